endpoint: null  # http://host:port of a running server; null starts one on this machine
url: null  # s3://bucket/prefix on that server, which is WRITTEN to; null makes a bucket named loaderbench
profile: null
region: null
anonymous: null  # true sends unsigned requests, for a public bucket
requester_pays: null  # true agrees to be billed by a requester-pays bucket
count: true  # count requests with network=direct too, through a proxy that adds no delay
