"""DETR, where a phrase is a row of the class head."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

import weightsurgery as ws
from trainers.data.dataset import OBJECT, canonical_name
from trainers.detectors.base import Detector, Features, padded
from trainers.detectors.criterion import Target, set_losses
from weightsurgery import SurgeryError
from weightsurgery.toolkit import documents
from weightsurgery.toolkit.detr import CLAIMED, unused_rows, used_rows, with_labels


class Detr(Detector):
    model_types = ("detr",)
    # Its attention matrices are all square, where teleporting is plain addition, so the feed-forward layers train too.
    adapted = ("model.encoder.layers.*.self_attn.*", "model.encoder.layers.*.mlp.*")

    def __init__(self, model: Any, checkpoint: ws.Model, image_size: int | None) -> None:
        super().__init__(model, checkpoint, image_size)
        # With this flag on, transformers feeds each decoder layer a normalised input that the weights never saw.
        model.config.auxiliary_loss = False
        model.model.backbone.to(memory_format=torch.channels_last)
        if model.device.type == "cpu":  # With heads this narrow, the fused kernel is the slower one there.
            model.config._attn_implementation = "eager"
        self._config = {"id2label": {str(row): name for row, name in model.config.id2label.items()}} | checkpoint.config
        self._rows: list[int | None] = []
        """The head's row for each phrase of the prompt."""
        self._learnt: list[int] = []
        """The rows that train, whose values are in `_learnt_rows`."""
        self._learnt_rows = torch.nn.Parameter(torch.empty(0))

    def stem_modules(self) -> list[torch.nn.Module]:
        return [self.model.model.backbone, self.model.model.input_projection]

    def stem(self, pixels: Tensor) -> Features:
        batch = pixels[None].contiguous(memory_format=torch.channels_last)
        features, _ = self.model.model.backbone(batch, torch.ones_like(batch[:, 0]))[-1]
        return [self.model.model.input_projection(features)[0]]

    def set_prompt(self, phrases: Sequence[str], *, learning: bool = False) -> list[str]:
        own = {canonical_name(name): row for name, row in used_rows(self._config).items()}
        self._rows = [own.get(canonical_name(phrase)) for phrase in phrases]
        unknown = [phrase for phrase, row in zip(phrases, self._rows, strict=True) if row is None]
        if not learning:
            return unknown
        free = unused_rows(self._config)
        if len(unknown) > len(free):
            raise SurgeryError(
                f"{self.checkpoint.label} has {len(free)} unused class rows, too few for {', '.join(unknown)}. "
                "Map classes to names that it knows with --prompt CLASS=NAME."
            )
        if unknown:
            self._config = with_labels(self._config, dict(zip(free, unknown, strict=False)))
        self.set_prompt(phrases)
        self._learnt = sorted({*self._config.get(CLAIMED, ())} & set(self._rows))
        head = self._head()
        start = head[self._learnt].clone()
        # An unused row was trained never to fire. It starts as "object", or as the mean of the real classes.
        if OBJECT in own:
            template = head[own[OBJECT]]
        else:
            real_classes = head[list(own.values())] if own else head
            template = real_classes.mean(0)
        start[[row in free for row in self._learnt]] = template
        self._learnt_rows = torch.nn.Parameter(start)
        return []

    def class_names(self) -> list[str]:
        return list(used_rows(self._config))

    def _head(self) -> Tensor:
        """The class head with its bias as a last column."""
        layer = self.model.class_labels_classifier
        return torch.cat([layer.weight, layer.bias[:, None]], 1)

    def _trained_head(self) -> Tensor:
        head = self._head()
        if not self._learnt:
            return head
        return head.index_copy(0, torch.tensor(self._learnt, device=head.device), self._learnt_rows)

    def head_parameters(self) -> list[torch.nn.Parameter]:
        return [self._learnt_rows] if self._learnt else []

    def trained_head_tensors(self) -> dict[str, Tensor]:
        if not self._learnt:
            return {}
        head = self._trained_head().detach()
        return {"class_labels_classifier.weight": head[:, :-1], "class_labels_classifier.bias": head[:, -1]}

    def side_files(self) -> dict[str, bytes]:
        files = super().side_files()
        if self._config.get(CLAIMED) != self.checkpoint.config.get(CLAIMED):
            files["config.json"] = documents.readable(self._config)
        return files

    def _forward(self, batch: Sequence[Features], *, every_layer: bool) -> tuple[Tensor, Tensor]:
        """Logits and boxes; (layers, batch, queries, ·)."""
        core = self.model.model
        maps, mask = padded([features[0] for features in batch])
        places = core.position_embedding(shape=maps.shape, device=maps.device, dtype=maps.dtype, mask=mask)
        places = places.flatten(2).transpose(1, 2)
        real = None if mask.all() else mask.flatten(1)
        memory = core.encoder(
            inputs_embeds=maps.flatten(2).mT.contiguous(), attention_mask=real, spatial_position_embeddings=places
        )
        queries = core.query_position_embeddings.weight.expand(len(batch), -1, -1)
        states: list[Tensor] = []
        layers = core.decoder.layers if every_layer else core.decoder.layers[-1:]
        hooks = [layer.register_forward_hook(lambda _, __, output: states.append(output)) for layer in layers]
        try:
            core.decoder(
                inputs_embeds=torch.zeros_like(queries),
                spatial_position_embeddings=places,
                object_queries_position_embeddings=queries,
                encoder_hidden_states=memory.last_hidden_state,
                encoder_attention_mask=real,
            )
        finally:
            for hook in hooks:
                hook.remove()
        # bfloat16 would place boxes to within a 256th of the image, which is much of a small object.
        with torch.autocast(maps.device.type, enabled=False):
            hidden, head = core.decoder.layernorm(torch.stack(states).float()), self._trained_head()
            return functional.linear(hidden, head[:, :-1], head[:, -1]), self.model.bbox_predictor(hidden).sigmoid()

    def losses(self, batch: Sequence[Features], targets: Sequence[Target]) -> dict[str, Tensor]:
        logits, boxes = self._forward(batch, every_layer=True)
        nothing = logits.shape[-1] - 1
        rows = torch.tensor([*self._rows, nothing], device=logits.device)
        weights = logits.new_ones(nothing + 1)
        weights[nothing] = self.model.config.eos_coefficient

        def class_loss(assigned: Tensor, _: int) -> Tensor:
            # Every layer matches as many queries, so the sum of the layers' means is one mean times their number.
            return len(logits) * functional.cross_entropy(logits.flatten(0, 2), rows[assigned.flatten()], weights)

        return set_losses(boxes, -logits.detach().softmax(-1)[..., rows[:-1]], class_loss, targets, self.model.config)

    def scores(self, batch: Sequence[Features]) -> tuple[Tensor, Tensor]:
        logits, boxes = self._forward(batch, every_layer=False)
        with_none = functional.pad(logits[0].softmax(-1), (0, 1))
        return with_none[..., [-1 if row is None else row for row in self._rows]], boxes[0]


DETECTOR = Detr
