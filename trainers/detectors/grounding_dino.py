"""Grounding DINO and MM-Grounding-DINO.

The losses are computed here and not by transformers, whose encoder terms are cut off from the encoder.
"""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch
import transformers
from torch import Tensor
from torchvision.ops import sigmoid_focal_loss

import weightsurgery as ws
from trainers.data.dataset import canonical_name
from trainers.detectors.base import Detector, Features, padded
from trainers.detectors.criterion import Target, set_losses
from trainers.models import build, preprocessor
from weightsurgery import SurgeryError

_CLASS_WEIGHT = 2.0


class GroundingDino(Detector):
    model_types = ("grounding-dino", "mm-grounding-dino")
    # Spelt out, because Swin, BERT and the decoder have encoders and attention too.
    adapted = tuple(
        f"model.encoder.layers.*.{module}.*"
        for module in ("text_enhancer_layer.self_attn", "fusion_layer.attn", "deformable_layer.self_attn")
    )
    unused = ("*.swin.layernorm.*",)  # transformers adds it. The published checkpoint does not have it.

    def __init__(self, model: Any, checkpoint: ws.Model, image_size: int | None) -> None:
        super().__init__(model, checkpoint, image_size)
        self._tokenizer = preprocessor(checkpoint, transformers.AutoTokenizer)
        self._text: Tensor | None = None

    @classmethod
    def build_model(cls, checkpoint: ws.Model) -> Any:
        return build(checkpoint, transformers.MODEL_FOR_ZERO_SHOT_OBJECT_DETECTION_MAPPING)

    def stem_modules(self) -> list[torch.nn.Module]:
        return [self.model.model.backbone.conv_encoder]

    def stem(self, pixels: Tensor) -> Features:
        levels = self.model.model.backbone.conv_encoder(pixels[None], torch.ones_like(pixels[:1]))
        return [features[0] for features, _ in levels]

    def set_prompt(self, phrases: Sequence[str], *, learning: bool = False) -> list[str]:
        tokenizer, limit = self._tokenizer, self.model.config.max_text_len
        # A full stop or question mark ends a phrase, so "st. bernard" would be two.
        pieces = [
            tokenizer.encode(re.sub(r"[.?]", " ", canonical_name(phrase)), add_special_tokens=False)
            for phrase in phrases
        ]
        for phrase, piece in zip(phrases, pieces, strict=True):
            if not piece or pieces.count(piece) > 1:
                raise SurgeryError(
                    f"The class {phrase!r} has no tokens of its own. Describe it with --prompt CLASS=TEXT."
                )
        ids, places = [tokenizer.cls_token_id], []
        for piece in pieces:
            places.append(slice(len(ids), len(ids) + len(piece)))
            ids += [*piece, tokenizer.convert_tokens_to_ids(".")]
        ids.append(tokenizer.sep_token_id)
        if len(ids) > limit:
            raise SurgeryError(
                f"These classes take {len(ids)} tokens, and the model reads {limit}. Choose fewer with --class."
            )
        self._ids, self._text = torch.tensor([ids], device=self.model.device), None
        self._spans = torch.zeros(len(phrases), len(ids), device=self.model.device)
        for index, place in enumerate(places):
            self._spans[index, place] = 1
        return []

    def _encode_text(self, encode: Callable[..., Any], *inputs: Tensor, **options: Any) -> Any:
        """One prompt serves the whole batch, and while BERT is frozen, the whole run."""
        text = self._text
        if text is None:
            text = encode(*(each[:1] for each in inputs), **options).last_hidden_state
            is_frozen = not any(each.requires_grad for each in self.model.model.text_backbone.parameters())
            if is_frozen:
                self._text = text
        return transformers.modeling_outputs.BaseModelOutput(last_hidden_state=text.expand(len(inputs[0]), -1, -1))

    def _placing_modules(self) -> set[torch.nn.Module]:
        """The modules behind sampling points and boxes. In bfloat16 they would be off by several pixels."""
        core = self.model.model
        attentions = [layer.deformable_layer.self_attn for layer in core.encoder.layers]
        attentions += [layer.encoder_attn for layer in core.decoder.layers]
        proposing = [core.encoder_output_bbox_embed] if self.model.config.two_stage else []
        # transformers builds the reference points in the dtype of the input projections' results.
        return {
            *core.input_proj_vision,
            *(each.sampling_offsets for each in attentions),
            *self.model.bbox_embed,
            *proposing,
        }

    def _check_size(self, shapes: list[torch.Size]) -> None:
        """Each query starts from a position of its own in the feature maps, whose heights and widths are `shapes`."""
        config, positions = self.model.config, sum(shape.numel() for shape in shapes)
        height, width = shapes[-1]
        for _ in range(config.num_feature_levels - len(shapes)):
            height, width = (height + 1) // 2, (width + 1) // 2
            positions += height * width
        if config.two_stage and positions < config.num_queries:
            raise SurgeryError(
                f"At a short side of {self.short}, an image has {positions} positions for the {config.num_queries} "
                f"queries of {self.checkpoint.label}. Raise --image-size."
            )

    def _forward(self, batch: Sequence[Features], *, every_layer: bool) -> tuple[Tensor, Tensor]:
        """Token logits and boxes; (layers, batch, queries, ·). With every layer, the encoder's proposals come last."""
        model, core = self.model, self.model.model
        levels = [padded(maps) for maps in zip(*batch, strict=True)]
        mask, ids = levels[0][1], self._ids.expand(len(batch), -1)
        self._check_size([mask.shape[1:] for _, mask in levels])
        with (
            _in_float32(self._placing_modules()),
            _patched_forward(core.backbone.conv_encoder, lambda *_: levels),
            _patched_forward(core.text_backbone, self._encode_text),
        ):
            # Past the backbone, only the pixels' mask is used, and the finest level's mask does as well.
            output = core(pixel_values=levels[0][0], pixel_mask=mask, input_ids=ids, return_dict=True)
        logits, boxes = [], []
        references = [output.init_reference_points, *output.intermediate_reference_points.unbind(1)]
        count = output.intermediate_hidden_states.shape[1]
        with torch.autocast(ids.device.type, enabled=False):
            text = output.encoder_last_hidden_state_text.float()
            for layer in range(0 if every_layer else count - 1, count):
                hidden, reference = output.intermediate_hidden_states[:, layer].float(), references[layer].float()
                logits.append(model.class_embed[layer](hidden, text, torch.ones_like(ids, dtype=torch.bool)))
                shift = torch.nn.functional.pad(reference.logit(1e-5), (0, 4 - reference.shape[-1]))
                boxes.append((model.bbox_embed[layer](hidden) + shift).sigmoid())
        if every_layer and output.enc_outputs_class is not None:
            best = output.enc_outputs_class.amax(-1).topk(model.config.num_queries, dim=1).indices[..., None]
            logits.append(output.enc_outputs_class.take_along_dim(best, 1).float())
            boxes.append(output.enc_outputs_coord_logits.take_along_dim(best, 1).float().sigmoid())
        return torch.stack(logits)[..., : ids.shape[1]], torch.stack(boxes)

    def losses(self, batch: Sequence[Features], targets: Sequence[Target]) -> dict[str, Tensor]:
        logits, boxes = self._forward(batch, every_layer=True)
        alpha, spans = self.model.config.focal_alpha, self._spans

        def class_loss(assigned: Tensor, count: int) -> Tensor:
            wanted = torch.nn.functional.pad(spans, (0, 0, 0, 1))[assigned]
            return _CLASS_WEIGHT * sigmoid_focal_loss(logits, wanted, alpha, reduction="sum") / count  # type: ignore[no-any-return]

        with torch.autocast(logits.device.type, enabled=False):
            fixed = logits.detach()
            present, absent = (sigmoid_focal_loss(fixed, torch.full_like(fixed, truth), alpha) for truth in (1, 0))
            return set_losses(boxes, self._per_phrase(present - absent), class_loss, targets, self.model.config)

    def _per_phrase(self, per_token: Tensor) -> Tensor:
        with torch.autocast(per_token.device.type, enabled=False):
            return per_token @ (self._spans / self._spans.sum(1, keepdim=True)).T

    def scores(self, batch: Sequence[Features]) -> tuple[Tensor, Tensor]:
        logits, boxes = self._forward(batch, every_layer=False)
        return self._per_phrase(logits[0].sigmoid()), boxes[0]


@contextlib.contextmanager
def _patched_forward(module: Any, forward: Callable[..., Any]) -> Iterator[None]:
    """Have a module call `forward(its own forward, ...)` for a while."""
    own = module.forward
    module.forward = lambda *inputs, **options: forward(own, *inputs, **options)
    try:
        yield
    finally:
        del module.forward


@contextlib.contextmanager
def _in_float32(modules: Iterable[torch.nn.Module]) -> Iterator[None]:
    """Exempt these modules from autocast for a while. Each takes one tensor."""

    def forward(own: Callable[[Tensor], Tensor], values: Tensor) -> Tensor:
        with torch.autocast(values.device.type, enabled=False):
            return own(values.float())

    with contextlib.ExitStack() as stack:
        for module in modules:
            stack.enter_context(_patched_forward(module, forward))
        yield


DETECTOR = GroundingDino
