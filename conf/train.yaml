defaults:
  - _self_
  - trainer: default
  - task: spectral # brings the groups attn, fusion, memory, ltm, model and data
  - callbacks: null
  - logger: null
  - sweep: null
  - experiment: null # your own, from -cd DIR
  - debug: null # last, so that it shortens a study too
  - override hydra/job_logging: none
  - override hydra/hydra_logging: none
  - override hydra/sweeper: study

seed: 0
out: runs
fresh: false # start over, and keep the old folders aside
stale: stop # if a change makes over an hour of stored work stale; retrain goes on, and trains beside it
parallel: auto # how many runs of a study this machine trains at once; auto gives each core or GPU one
detach: false # with a SLURM launcher, return once the first jobs are in; the study finishes by itself

evaluation:
  batch_size: 16
  val_samples: 2048 # the most that are scored, evenly spaced; null takes all
  test_samples: null

wandb:
  mode: offline # online, offline or disabled. WANDB_MODE may turn it down, but never up
  project: null # by default WANDB_PROJECT, or else attn-arms
  entity: null
  tags: []
  notes: null

# Lightning's own, by name (docs/hooks.md). They are recorded, but are no part of a run's identity.
callbacks: {}
logger: {}

# A preset such as debug=smoke serves every task.
presets:
  stages: [pretrain, finetune] # those that it may name; a task ignores the ones that it lacks
  other_stages: {} # what it sets in each stage of another name

# What a study fixes before it runs. null takes the default (docs/studies.md).
plan:
  name: null # the study keeps one folder and one W&B group under this name, as seeds and arms are added
  varies: null
  by: []
  baseline: null
  metric: null
  direction: null
  margin: null
  arms: null # name: [overrides], in place of a grid
  match: null # parameters or flops
  looks: null # judge after these numbers of seeds, such as [5,10,15], and stop the arms that are decided
  tune: null # a key to search for each arm before it is judged, such as finetune.lr
  tune_seeds: null # how many seeds each tuning trial has, or a list of them; by default one
  ladder: null # name: [overrides] for each rung, cheapest first
  choose: null # best or cheapest
  cost: null # what cheapest minimises; by default flops
  max_gpu_hours: null # refuse a study whose estimate may exceed this

hydra:
  # Runs choose their own folders, so Hydra writes none.
  output_subdir: null
  run:
    dir: .
  sweep:
    subdir: ""
  help:
    template: |
      Train and test one attention arm, or a whole study.

        python train.py attn=additive             one run
        python train.py -m attn=less,full seed=0,1,2
        python train.py -m sweep=synthetic        a study; add hydra/launcher=slurm_h100 for a cluster
        python train.py -m sweep=synthetic attn=less,mixer attn.module=mine.Gated   your own operator
        python train.py -m task=own own.module=lm +own.options.attention=softmax,gated   your own model
        python train.py task=video memory=ltm
        python train.py -cd DIR +experiment=NAME  your own DIR/experiment/NAME.yaml

      Groups (group=option):

      $APP_CONFIG_GROUPS
      Settings (key=value):

      $CONFIG
