url: null  # s3://bucket/prefix; copies are WRITTEN there, and nowhere else. To read your own data, use dataset.path
endpoint: null  # http(s)://host:port of a compatible store; null is AWS, or what the profile names
profile: null
region: null
anonymous: null  # true sends unsigned requests, for a public bucket
requester_pays: null  # true agrees to be billed by a requester-pays bucket
count: true  # on an http endpoint, count requests through a proxy that adds no delay
