"""SAMO's detector, as its checkpoint describes it, and the names of its expert units and gate."""

import math
from dataclasses import asdict, dataclass, replace

from weightsurgery import documents
from weightsurgery.errors import SurgeryError, refuse_newer
from weightsurgery.model.model import Model

FORMAT, KEY = 1, "samo"
BACKBONES = ("resnet18", "resnet50", "vgg16")
STAGES = ("stem", "layer1", "layer2", "layer3")
MOST_EXPERTS = 64
Interval = tuple[float, float]


@dataclass(frozen=True)
class Units:
    """The expert units. Each is a copy of the backbone from the stage `split` on."""

    split: str
    intervals: tuple[Interval, ...]
    """For each expert, the base detector's confidences [low, high) whose regions the gate learns to send to it."""
    margin: float = 0.6

    def __post_init__(self) -> None:
        if self.split not in STAGES[1:]:
            raise SurgeryError(f"The units must start at one of {', '.join(STAGES[1:])}, not {self.split!r}.")
        if not 1 <= len(self.intervals) <= MOST_EXPERTS or not all(0 <= low < high for low, high in self.intervals):
            raise SurgeryError(f"There must be 1 to {MOST_EXPERTS} experts, each with an interval [low, high).")
        if not math.isfinite(self.margin):
            raise SurgeryError("The gate's margin must be a finite number.")

    @classmethod
    def usual(cls, count: int, split: str = "layer2", margin: float = 0.6) -> "Units":
        """The paper's intervals: expert 0 has the confident regions, and the others share the rest evenly."""
        if not 1 <= count <= MOST_EXPERTS:
            raise SurgeryError(f"--experts must be from 1 to {MOST_EXPERTS}, not {count}.")
        edges = [round(0.95 - 0.94 * index / max(1, count - 1), 6) for index in range(count)]
        return cls(split, tuple(zip(edges, [1.1, *edges], strict=False)), margin)

    @property
    def count(self) -> int:
        return len(self.intervals)

    @property
    def stages(self) -> tuple[str, ...]:
        return STAGES[STAGES.index(self.split) :]

    def owns(self, name: str) -> bool:
        """Whether a plain detector's tensor is one that each unit has a copy of."""
        return name.startswith(tuple(f"backbone.{stage}." for stage in self.stages))


@dataclass(frozen=True)
class Architecture:
    """Faster R-CNN in its C4 form. Without `units` it is a plain detector."""

    backbone: str
    classes: tuple[str, ...]
    image_size: int
    rois: int
    roi_size: int
    anchors: tuple[int, ...]
    units: Units | None = None

    @property
    def plain(self) -> "Architecture":
        return replace(self, units=None)

    def metadata(self) -> dict[str, str]:
        return {KEY: documents.compact({"format": FORMAT, **asdict(self)})}


def architecture_of(checkpoint: Model) -> Architecture:
    if KEY not in checkpoint.metadata:
        raise SurgeryError(f"{checkpoint.label} is not a detector from `ws train source` or `ws train samo`.")
    stated = documents.parse(checkpoint.metadata[KEY], f"The description in {checkpoint.label}")
    version = stated.pop("format", None)
    refuse_newer(checkpoint.label, "SAMO", version, FORMAT)
    try:
        units = stated["units"]
        if units is not None:
            units = Units(units["split"], tuple((low, high) for low, high in units["intervals"]), units["margin"])
        stated |= {"classes": tuple(stated["classes"]), "anchors": tuple(stated["anchors"]), "units": units}
        found = Architecture(**stated)
        sizes = (found.image_size, found.rois, found.roi_size, *found.anchors)
        named = found.classes and all(isinstance(name, str) for name in found.classes)
        if (
            version == FORMAT
            and found.backbone in BACKBONES
            and named
            and all(type(n) is int and 0 < n < 1 << 16 for n in sizes)
        ):
            return found
    except (KeyError, TypeError, ValueError):
        pass
    raise SurgeryError(f"{checkpoint.label} has a corrupt description of its detector. Fetch or make it again.")


def unit_name(index: int, name: str) -> str:
    """A plain detector's `backbone.layer2.…` as expert `index` holds it."""
    return f"experts.{index}.{name.removeprefix('backbone.')}"


def gate_layers(channels: int, experts: int) -> dict[str, tuple[int, int, int]]:
    """The gate's convolutions, each as (outputs, inputs, kernel): three blocks down, two up, and the classifier."""
    blocks = {
        "down1": (32, channels),
        "down2": (64, 32),
        "down3": (128, 64),
        "up1": (64, 128 + 64),
        "up2": (32, 64 + 32),
    }
    layers = {
        f"{block}_{step}": (outputs, inputs if step == "a" else outputs, 3)
        for block, (outputs, inputs) in blocks.items()
        for step in "ab"
    }
    return layers | {"classifier": (experts, 32, 1)}
