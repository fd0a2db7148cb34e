"""Tied weights: one tensor under several names, of which a file may store one or all.

Equal bytes alone prove no tie, since fresh layers and whole towers are often clones. It takes the file's metadata,
shared memory, an embedding beside its output head, or the word of transformers.
"""

from collections.abc import Mapping
from dataclasses import replace

from weightsurgery.documents import Document
from weightsurgery.errors import SurgeryError, some
from weightsurgery.model import configs
from weightsurgery.model.families.transformers import Loader, loader_for
from weightsurgery.model.names import block_of, common_modules
from weightsurgery.model.roles import is_output_head
from weightsurgery.model.structure import Structure
from weightsurgery.model.weight import Role, Weight
from weightsurgery.tensors.compare import RELATED, cosine, same_values
from weightsurgery.tensors.rearrange import section
from weightsurgery.tensors.tensor import Tensor

USUAL_HEAD = "lm_head.weight"


def with_stored_ties(structure: Structure, declared: Mapping[str, str]) -> Structure:
    """With the ties that a checkpoint shows by itself. `declared` gives a stored name for each known alias."""
    layout = structure.layout
    ties = {
        alias: layout[root]
        for alias, root in declared.items()
        if alias != root and root not in declared and same_values(layout.get(alias, layout[root]), layout[root])
    }
    structure = structure.with_ties(ties)
    return structure if configs.says_untied(structure.config) else structure.with_ties(_tables_stored_twice(structure))


def _tables_stored_twice(structure: Structure) -> dict[str, Tensor]:
    tables = [weight for weight in structure.weights.values() if weight.is_embedding]
    ties: dict[str, Weight] = {}
    for shared in (table for table in tables if _is_shared(table.name)):
        scope = shared.name.removesuffix("shared.weight")
        others = (table for table in tables if table is not shared and table.name.startswith(scope))
        ties |= {table.name: shared for table in others if not _has_aliases(table, structure) and _equal(table, shared)}
    embeddings = [table for table in tables if not is_output_head(table.name)]
    for head in (table for table in tables if is_output_head(table.name) and not _has_aliases(table, structure)):
        equal = [ties.get(table.name, table) for table in _nearest(head, embeddings) if _equal(table, head)]
        if len(set(equal)) == 1:
            ties[head.name] = equal[0]
    return dict(ties)


def _is_shared(name: str) -> bool:
    return name.split(".")[-2:] == ["shared", "weight"]


def _has_aliases(weight: Weight, structure: Structure) -> bool:
    return weight.name in structure.tie_groups


def _equal(first: Tensor, second: Tensor) -> bool:
    return first.dtype == second.dtype and same_values(first, second)


def _nearest(head: Weight, embeddings: list[Weight]) -> list[Weight]:
    """The embeddings that share the most modules with a head: those of its own tower."""
    depths = [len(common_modules(head.name, table.name)) for table in embeddings]
    return [table for table, depth in zip(embeddings, depths, strict=True) if depth == max(depths)]


def with_loaded_ties(structure: Structure, loader: Loader) -> Structure:
    """With the ties that transformers makes on loading. It leaves two names apart if their values differ."""
    loaded = loader.load({**structure.layout, **structure.unstored}, on_disk=structure.on_disk).tensors
    ties: dict[str, Tensor] = {}
    for group in loader.tie_groups:
        present = [loaded[name] for name in group if name in loaded]
        if not present:
            continue
        ties |= {name: present[0] for name in group if name not in loaded}
        for twin in present[1:]:
            if isinstance(twin, Weight) and structure.tied_names(twin.name) == [twin.name] and _equal(twin, present[0]):
                ties[twin.name] = present[0]
    return replace(structure.with_ties(ties), knows_all_ties=True)


def is_plain_decoder(structure: Structure) -> bool:
    """Whether it is a language model whose only possible tie is that of its embedding and a head that is not stored."""
    config = structure.config
    if not configs.architecture(config).endswith(("ForCausalLM", "LMHeadModel")) or configs.says_untied(config):
        return False
    if config.get("is_encoder_decoder") or "text_config" in config:
        return False
    tables = [weight for weight in structure.weights.values() if weight.role is Role.TOKEN_TABLE]
    blocks: dict[tuple[str, int], set[str]] = {}
    for stack, number, rest in filter(None, map(block_of, structure.layout)):
        blocks.setdefault((stack, number), set()).add(rest)
    # A block that lacks tensors which another has may be sharing them.
    blocks_are_alike = len(set(map(frozenset, blocks.values()))) == 1
    return len(tables) == 1 and blocks_are_alike


def with_all_ties(structure: Structure) -> Structure:
    """With every name of every tied weight, as it takes to set one name apart from the others."""
    config = structure.config
    if structure.knows_all_ties or not configs.architecture(config) or configs.says_untied(config):
        return structure
    if structure.tie_groups and is_plain_decoder(structure):
        return structure
    if loader := loader_for(config):
        return with_loaded_ties(structure, loader)
    has_head = any(weight.is_embedding and is_output_head(name) for name, weight in structure.named.items())
    if has_head or not configs.has_output_head(config):
        return structure
    raise SurgeryError(
        f"The fine-tune changed the embedding of {structure.label} apart from the output head that is tied to it. "
        "Naming that head needs a transformers that knows the model. In weightsurgery's folder, run: "
        "pip install '.[train]'"
    )


def untied(structure: Structure, config: Document) -> tuple[dict[str, Tensor], Document]:
    """The layout and config of a model in which a tie has come apart.

    transformers has one switch for all of a model's ties, so every tied name is stored. Where the switch would
    change what the model computes, it stays on: names that are stored with different values load apart anyway.
    """
    structure = with_all_ties(structure)
    loader = None if is_plain_decoder(structure) and not structure.knows_all_ties else loader_for(config)
    stored_name = loader.stored_name(structure.layout) if loader and structure.on_disk else str
    layout = {**structure.layout, **{stored_name(name): view for name, view in structure.unstored.items()}}
    if not config or (loader and not loader.unties_cleanly()):
        return layout, config
    if loader and (apart := loader_for(configs.untied(structure.config or config))):
        shapes = apart.shapes
        if misfits := [name for name, view in structure.unstored.items() if shapes.get(name, view.shape) != view.shape]:
            raise SurgeryError(
                f"The fine-tune unties {some(misfits)}, for which the config of {structure.label} gives another shape "
                "than that of the weight which it is tied to. Correct the config, or leave it out with --exclude."
            )
    return layout, configs.untied(config)


def tied_table(table: Weight, home: Structure, *, has_values: bool, is_taken: bool) -> Weight | None:
    """The embedding of `home` that another model's token table, whose name `home` lacks, is tied to.

    This is for when transformers cannot be asked. `is_taken` says that the other model has that embedding too.
    """
    candidates = [weight for weight in home.weights.values() if weight.is_embedding and _alike_in_size(weight, table)]
    if not table.is_embedding or len(candidates) != 1 or configs.says_untied(home.config):
        return None
    (embedding,) = candidates
    is_head = is_output_head(table.name)
    if is_taken and not (is_head or _is_shared(table.name) or _is_shared(embedding.name)):
        return None  # A second embedding beside the first is a clone.
    if not has_values or (is_head and configs.says_tied(home.config)):
        return embedding
    shape = min(table.shape, embedding.shape)
    return embedding if cosine(section(table, 0, shape), section(embedding, 0, shape)) > RELATED else None


def _alike_in_size(first: Weight, second: Weight) -> bool:
    """Whether two tables could be one, give or take added tokens."""
    fewer, more = sorted((first.shape[0], second.shape[0])) if second.shape else (0, 0)
    return first.shape[1:] == second.shape[1:] and 2 * fewer > more
