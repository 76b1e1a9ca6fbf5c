endpoint: null  # these keys are the access to a dataset.path in S3
profile: null
region: null
anonymous: null  # true sends unsigned requests, for a public bucket
requester_pays: null  # true agrees to be billed by a requester-pays bucket
