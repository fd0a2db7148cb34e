# SAMO from Pascal VOC to Watercolor. DATA holds VOCdevkit and watercolor, as their archives unpack:
#   python -m trainers.samo.protocol examples/samo_voc_watercolor.yml --root DATA -o work
source:
  train:
    - {data: VOCdevkit/VOC2007, split: train}
    - {data: VOCdevkit/VOC2012, split: train}
  test: {data: VOCdevkit/VOC2012, split: val}
target:
  train: [{data: watercolor, split: train}]
  test: {data: watercolor, split: test}
classes: [bicycle, bird, car, cat, dog, person]
stage_1: {backbone: resnet50}
stage_2: {epochs: 10}
