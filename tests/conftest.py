import os

# Nothing in a test may reach beyond loopback, whatever it imports.
os.environ.update(
    AWS_EC2_METADATA_DISABLED="true",
    BUGGER_OFF="true",
    HF_HUB_OFFLINE="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    MINIO_UPDATE="off",
)
