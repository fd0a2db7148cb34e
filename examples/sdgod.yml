# ABRA's protocol on SDGOD (the Diverse Weather data set), from clear days to its four other conditions.
# Each condition is a Pascal VOC folder; change the paths if yours are named otherwise. Then:
#   python -m trainers.abra.protocol examples/sdgod.yml --root SDGOD -o work
# Each target is cut in two fixed halves: one trains its domain expert, and the other is scored.
source: {data: daytime_clear/VOC2007, split: train}
targets:
  day-foggy:
    train: {data: daytime_foggy/VOC2007, half: 0}
    test: {data: daytime_foggy/VOC2007, half: 1}
  dusk-rainy:
    train: {data: dusk_rainy/VOC2007, half: 0}
    test: {data: dusk_rainy/VOC2007, half: 1}
  night-clear:
    train: {data: night_sunny/VOC2007, half: 0}
    test: {data: night_sunny/VOC2007, half: 1}
  night-rainy:
    train: {data: night_rainy/VOC2007, half: 0}
    test: {data: night_rainy/VOC2007, half: 1}
classes: [bike, bus, motor, rider]
prompts: {bike: bicycle, motor: motorcycle}
seeds: [0, 1, 2]
fda: {lr: 0.003}
