factory: ???  # path/to/file.py:make or package.module:make
autocast: true  # on a GPU only
ema: false  # keep an averaged copy of the weights, and validate with it
