_target_: ablations.tasks.video.clips.Clips
root: ??? # a folder of mp4 files, at any depth
splits: null # a folder with train.txt, val.txt and test.txt; null goes by folder names, or by split_seed
split_seed: 0
frames: 16
context: 8 # frames that a rollout is given; it generates the rest
test_frames: null # longer samples for validation and testing; `frames` and `context` then serve training
test_context: null # null generates as many frames as a training sample does
height: 16 # frames are resized to this
width: 32
skip: null # frames left out at the start of each clip; null is 100 for Minecraft, else 0
