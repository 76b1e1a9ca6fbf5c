# The libraries of `quick` along each further axis, one change at a time.
# A set number of rounds gives narrower intervals than a race of as many, which must allow for stopping early.
defaults: [quick, _self_]
common:
  protocol.seconds: 0.4  # unlike `quick`'s, so that these trials are not pooled with its race
  protocol.confirm_s: 0
  repeats: 6
  budget_s: 210
  then: null
grids:
  - batch_size: 8,32,64  # above 64, an epoch has no room for torchdata's steady window
  - workers: 0,1,2
  - {gpus: 0, ranks: "1,2", workers: 1}  # two workers in all, which two cores can run
  - {model: emulated, model.step_ms: 17.92}  # the demand's step, for 32 images
  - filter: "[0,1,2,3,4,5,6,7,8,9]"  # half of the classes
