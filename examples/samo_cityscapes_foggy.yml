# SAMO from Cityscapes to its densest fog. Unpack gtFine, leftImg8bit and leftImg8bit_foggy into one folder, then:
#   python -m trainers.samo.protocol examples/samo_cityscapes_foggy.yml --root CITYSCAPES -o work
source:
  train: [{data: leftImg8bit, split: train}]
  test: {data: leftImg8bit, split: val}
target:
  train: [{data: leftImg8bit_foggy, split: train}]
  test: {data: leftImg8bit_foggy, split: val}
classes: [person, rider, car, truck, bus, train, motorcycle, bicycle]
stage_1: {backbone: resnet50, epochs: 20, lr_drops: [16]}
stage_2: {epochs: 10}
