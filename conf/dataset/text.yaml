path: ???  # a .jsonl, .json, .parquet, .arrow, .csv, .tsv or .txt file, token ids in .bin or .npy, or a folder of them
field: text  # or several, which are joined by a newline: [question,answer]
encoding: null  # unless it is UTF-8, UTF-16 or Windows-1252
token_dtype: null  # of a .bin file; by default uint16
split: null  # by default the phase's
samples: null  # the first so many documents; by default all
tokenizer: bytes  # a token for each byte of UTF-8; or a name on the Hugging Face Hub, or a tokenizer.json
tokenize: ahead  # or live, in the workers
sequence_length: 2048  # documents are truncated to it, or packed into blocks of it
packing: false
skip_bad: false  # leave out unreadable lines and files instead of refusing them
max_characters: 10000000  # in one document or line
