path: ???  # PATH/CLASS/image.jpg, PATH/train/CLASS/image.jpg, images straight in PATH, or a table of them; on a disk or at s3://
labels: null  # a table of names and labels, or `folders`; by default the one obvious table, if there is one
label_column: null  # in that table; by default the obvious one
root: null  # the folder that the table's names refer to; by default they are looked for
encoding: null  # of the table, unless it is UTF-8, UTF-16 or Windows-1252
whole_files: null  # true ignores columns that mark a part of a file
in_place: null  # true times the libraries on your own files, and copies none
split: null  # by default the phase's
samples: null  # all
image_size: null  # the images' own where they share one, else 224
short_side: null  # store larger images scaled down to this many pixels, which changes them
skip_bad: false  # leave out unreadable images instead of refusing them
max_pixels: 100000000  # in one image
