# SAMO from Sim10k to Cityscapes, for cars. DATA holds sim10k/VOC2012 and cityscapes, as their archives unpack:
#   python -m trainers.samo.protocol examples/samo_sim10k_cityscapes.yml --root DATA -o work
source:
  train: [{data: sim10k/VOC2012, span: [0, 8550]}]
  test: {data: sim10k/VOC2012, span: [8550, 10000]}
target:
  train: [{data: cityscapes, split: train}]
  test: {data: cityscapes, split: val}
classes: [car]
stage_1: {backbone: resnet50}
stage_2: {epochs: 10}
