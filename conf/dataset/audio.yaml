path: ???  # PATH/CLASS/a.wav, PATH/train/CLASS/a.wav, files straight in PATH, a table of them, or Parquet
labels: null  # a table of names and labels, or `folders`; by default the one obvious table, if there is one
label_column: null  # in that table; by default the obvious one
root: null  # the folder that the table's names refer to; by default they are looked for
encoding: null  # of the table, unless it is UTF-8, UTF-16 or Windows-1252
whole_files: null  # true ignores columns that mark a part of a file
field: null  # the column of Parquet that holds the files; by default the only one
split: null  # by default the phase's
samples: null  # all
sample_rate: 16000  # in a batch
channels: 1  # in a batch: 1 or 2
skip_bad: false  # leave out unreadable files instead of refusing them
max_seconds: 600  # in one file or segment
