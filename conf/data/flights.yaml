_target_: ablations.tasks.video.flights.Flights
frames: 16
context: 8 # frames that a rollout is given; it generates the rest
size: 16 # the side of a frame, in pixels
stride: 4 # the camera moves by multiples of this many pixels
absence: 4 # frames out of view, after which ground counts as revisited
positions: ground # or frame: tokens know only their position in the frame and the camera's moves, as on clips
pieces: null # lays each flight's ground from this many parts of the scene, so that locations look alike
test_frames: null # longer flights for validation and testing; `frames` and `context` then serve training
test_context: null # null generates as many frames as a training flight does
