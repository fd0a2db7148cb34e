# ABRA's protocol from Cityscapes to Foggy Cityscapes, with Grounding DINO and the paper's settings.
# Unpack gtFine, leftImg8bit and leftImg8bit_foggy into one folder, then:
#   python -m trainers.abra.protocol examples/cityscapes_foggy.yml --root CITYSCAPES -o work
source: {data: leftImg8bit, split: train}
targets:
  foggy:
    train: {data: leftImg8bit_foggy, split: train}
    test: {data: leftImg8bit_foggy, split: val}
classes: [bus, motorcycle, rider, train, truck]
seeds: [0, 1, 2]
fda: {lr: 0.003}
shots: [1, 5, 10, 20, 30]
full_fine_tuning: true
