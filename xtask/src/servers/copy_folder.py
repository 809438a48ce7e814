"""Copies a folder to or from S3 with boto3, and prints the seconds that it took.

Usage: copy_folder.py up|down FOLDER BUCKET PREFIX
"""

import sys
import time
from pathlib import Path

import boto3
from boto3.s3.transfer import TransferConfig, create_transfer_manager

direction, folder, bucket, prefix = sys.argv[1], Path(sys.argv[2]), sys.argv[3], sys.argv[4]
client = boto3.client("s3")
start = time.perf_counter()
with create_transfer_manager(client, TransferConfig()) as manager:
    transfers = []
    if direction == "up":
        for path in filter(Path.is_file, folder.rglob("*")):
            transfers.append(manager.upload(str(path), bucket, f"{prefix}/{path.relative_to(folder)}"))
    else:
        for page in client.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=f"{prefix}/"):
            for entry in page["Contents"]:
                path = folder / entry["Key"].removeprefix(f"{prefix}/")
                path.parent.mkdir(parents=True, exist_ok=True)
                transfers.append(manager.download(bucket, entry["Key"], str(path)))
    for transfer in transfers:
        transfer.result()
sys.stdout.write(f"{time.perf_counter() - start}\n")
