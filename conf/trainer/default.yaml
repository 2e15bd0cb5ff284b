accelerator: auto # gpu if there is one, else cpu
devices: 1 # for each node; the SLURM launcher sets this and `nodes`
nodes: 1
precision: auto # bf16 on a GPU, else fp32
accumulate: 1 # gradient accumulation: the micro-batches of each device in a step; auto takes the fewest that fit
gpu_memory_gb: null # of the GPU that must hold a micro-batch: this machine's, or 80 for SLURM jobs
activation_checkpointing: false
compile: false # true compiles the loss; cuda_graphs also replays it as a CUDA graph
deterministic: false # true allows only kernels that repeat exactly, which are slower on a GPU
workers: auto # on a GPU, all of a rank's cores but one; else 0
log_every: 25 # steps
checkpoint_every: 250
validations: 4 # for each stage
