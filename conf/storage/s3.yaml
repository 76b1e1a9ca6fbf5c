url: null  # s3://bucket/prefix; nothing is written outside it
endpoint: null  # http(s)://host:port of a compatible store; null is AWS, or what the profile names
profile: null
region: null
count: true  # on an http endpoint, count requests and bytes through a proxy that adds no delay
