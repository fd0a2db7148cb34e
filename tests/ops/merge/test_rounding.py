"""`tsv` and `iso_c` on 16-bit checkpoints, against the merge of their float32 originals."""

import pytest
import torch

import weightsurgery as ws
from tests.builders import every_device, papers

SHAPES = {"tall.weight": (320, 128), "wide.weight": (128, 320), "square.weight": (192, 192)}
each_method = pytest.mark.parametrize("method", ["tsv", "iso_c"])
each_dtype = pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)


def base_model():
    """Rows and columns differ in size, and a few weights are outliers, as in trained models."""
    torch.manual_seed(0)
    state = {}
    for name, (rows, columns) in SHAPES.items():
        sizes = (0.4 * torch.randn(rows, 1)).exp() * (0.4 * torch.randn(columns)).exp()
        state[name] = 0.03 * sizes * torch.randn(rows, columns)
        state[name][3, 5], state[name][40, 9] = 2.1, -1.3
    return state


def tuned(base, rank, size=0.002):
    """With an update of this rank, or of full rank, whose entries are of this size."""

    def update(rows, columns):
        if rank is None:
            return torch.randn(rows, columns)
        return torch.randn(rows, rank) @ torch.randn(rank, columns) / rank**0.5

    return {name: tensor + size * update(*tensor.shape) for name, tensor in base.items()}


def cast(state, *dtypes):
    for dtype in dtypes:
        state = {name: tensor.to(dtype) for name, tensor in state.items()}
    return state


def merged(method, base, inputs, **options):
    result = ws.merge(inputs, method=method, base=base, weights=[1, 0.7], dtype="float32", **options).state_dict
    return {name: (result[name] - base[name].float()).numpy() for name in base}


def error(found, expected):
    return max(papers.relative_error(found[name], expected[name]) for name in expected)


@every_device
@each_method
@each_dtype
@pytest.mark.parametrize("rank", [1, 8, 40])
@pytest.mark.parametrize("tuned_from", ["the rounded base", "the original"])
def test_low_rank_updates_merge_as_their_originals(device, method, dtype, rank, tuned_from):
    base = base_model() if tuned_from == "the original" else cast(base_model(), dtype, torch.float32)
    inputs = [tuned(base, rank), tuned(base, rank)]
    found = merged(method, cast(base, dtype), [cast(each, dtype) for each in inputs], device=device)
    assert error(found, merged(method, base, inputs)) < 0.1


@each_method
@each_dtype
@pytest.mark.parametrize("size", [0.001, 0.01])
def test_full_rank_updates_lose_no_direction(method, dtype, size):
    base = cast(base_model(), dtype, torch.float32)
    inputs = [tuned(base, None, size), tuned(base, None, size)]
    rounded = [cast(each, dtype) for each in inputs]
    found = merged(method, cast(base, dtype), rounded)
    # Scaled by 3.01, the same values lie on no 16-bit grid, so nothing can be cut from them.
    tripled = [{name: 3.01 * tensor.float() for name, tensor in state.items()} for state in (base, *rounded)]
    uncut = {name: update / 3.01 for name, update in merged(method, tripled[0], tripled[1:]).items()}
    assert error(found, uncut) < 0.01
    if method == "iso_c":
        assert error(found, merged(method, base, inputs)) < 0.2


@each_method
@pytest.mark.parametrize("form", ["upcast", "residuals", "only the base rounded", "only one input rounded", "adapter"])
def test_the_noise_is_seen_in_any_form(method, form):
    original = base_model()
    base = cast(original, torch.bfloat16, torch.float32)
    start = original if form == "only the base rounded" else base
    inputs = [tuned(start, 4), tuned(start, 4)]
    rounded = [cast(each, torch.bfloat16, torch.float32) for each in inputs]
    given = {
        "upcast": rounded,
        "residuals": [ws.extract(base=base, tuned=each, kind="dense").residual for each in rounded],
        "only the base rounded": inputs,
        "only one input rounded": [rounded[0], inputs[1]],
        "adapter": [rounded[0], ws.extract(base=start, tuned=inputs[1], rank=4).residual],
    }[form]
    assert error(merged(method, base, given), merged(method, start, inputs)) < 0.1


def test_an_exact_update_of_a_16_bit_base_keeps_its_faint_directions():
    base = cast(base_model(), torch.bfloat16, torch.float32)
    inputs = [tuned(tuned(base, 2), 2, size=4e-6), tuned(base, 2)]
    for update in merged("iso_c", base, inputs).values():
        assert torch.linalg.matrix_rank(torch.tensor(update), rtol=0.5) == 6


def test_an_update_that_is_all_beneath_the_noise_is_not_erased():
    base = cast(base_model(), torch.bfloat16)
    inputs = [cast(tuned(base, None, size=2e-5), torch.bfloat16) for _ in range(2)]
    for name, update in merged("iso_c", base, inputs).items():
        summed = sum(w * (each[name].float() - base[name].float()) for w, each in zip([1, 0.7], inputs, strict=True))
        assert torch.cosine_similarity(torch.tensor(update).flatten(), summed.flatten(), 0) > 0.7


def test_a_bank_takes_out_the_noise_of_its_source_on_another_target():
    base = cast(base_model(), torch.bfloat16, torch.float32)
    target, inputs = tuned(base, None, size=0.001), [tuned(base, 4), tuned(base, 4)]
    results = []
    for folder, dtype in (("exact", torch.float32), ("rounded", torch.bfloat16)):
        bank = ws.Bank.init(folder, base=cast(base, dtype))
        for name, state in zip("ab", inputs, strict=True):
            bank.add([cast(state, dtype)], name=name)
        built = bank.build(["a", "b"], target=target, method="iso_c", scale=3).state_dict
        results.append({name: (built[name] - target[name]).numpy() for name in target})
    assert error(results[1], results[0]) < 0.1
