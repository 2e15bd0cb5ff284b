defaults:
  - _self_
  - data: null # other data, named as for training
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none

run: ??? # the folder of a finished run, or of a study
out: null # where scores and pictures go; by default `eval` in that folder
wavelength_range_nm: null # [low,high]: the model sees only these bands
sensor: null # sentinel2, or a CSV file of center_nm,fwhm_nm: the model sees that sensor's bands
normalise_by: run # or data, for other data in other units

# Without data=..., these say where the run's own data has moved to.
data:
  image: null
  labels: null
  train_labels: null
  test_labels: null
  wavelengths: null
  root: null
  splits: null

trainer:
  accelerator: auto
  devices: 1
  workers: auto

hydra:
  output_subdir: null
  run:
    dir: .
  help:
    template: |
      Score a finished run or study again, and draw its predictions.

        python eval.py run=DIR
        python eval.py run=DIR wavelength_range_nm=[400,1000]
        python eval.py run=DIR sensor=sentinel2
        python eval.py run=DIR data=scene data.image=FILE data.labels=FILE
        python eval.py run=STUDY sensor=sentinel2     every run, and the paired report
        python eval.py -m run=DIR ltm.topk=2,4,8      also ltm.tile and ltm.select

      Settings (key=value):

      $CONFIG
