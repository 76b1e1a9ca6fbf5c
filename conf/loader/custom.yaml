factory: ???  # path/to/file.py:make or package.module:make
