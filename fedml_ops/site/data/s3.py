"""Data files on S3. Each is copied to a private folder for as long as it takes to read it."""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedml_ops.common.errors import FedmlOpsError, InputError
from fedml_ops.config.data import DataConfig, is_s3, location_text


@contextmanager
def local_copies(config: DataConfig) -> Iterator[tuple[DataConfig, Callable[[str], str]]]:
    """`config` with local paths alone, and a function that puts their URLs back into a text."""
    remote = dict.fromkeys(filter(is_s3, config.locations))
    if not remote:
        yield config, str
        return
    with tempfile.TemporaryDirectory() as folder:
        copies = {url: Path(folder, f"{i}-{url.name}") for i, url in enumerate(remote)}
        for url, copy in copies.items():
            with _explaining_faults(url):
                _client().download_file(*_bucket_and_key(url), str(copy))

        def with_urls(text: str) -> str:
            for url, copy in copies.items():
                text = text.replace(str(copy), location_text(url))
            return text

        try:
            yield config.relocated(copies), with_urls
        except InputError as error:
            raise InputError(with_urls(str(error))) from None


def size(url: Path) -> int:
    """In bytes. Raises `FedmlOpsError` if the object cannot be read."""
    with _explaining_faults(url):
        bucket, key = _bucket_and_key(url)
        return int(_client().head_object(Bucket=bucket, Key=key)["ContentLength"])


def _client() -> Any:
    import boto3
    from botocore.config import Config

    return boto3.Session().client(
        "s3", config=Config(connect_timeout=10, retries={"max_attempts": 2})
    )


def _bucket_and_key(url: Path) -> tuple[str, str]:
    bucket, _, key = location_text(url).removeprefix("s3://").partition("/")
    if key.rpartition("/")[2] in ("", "."):
        raise InputError(f"{location_text(url)}: write s3://BUCKET/KEY, which names one file.")
    return bucket, key


@contextmanager
def _explaining_faults(url: Path) -> Iterator[None]:
    shown = location_text(url)
    try:
        from boto3.exceptions import RetriesExceededError
        from botocore import exceptions
    except ImportError:
        raise InputError(f'{shown}: reading from S3 needs boto3: pip install ".[s3]".') from None
    keys = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE."
    try:
        yield
    except exceptions.ClientError as error:
        status = error.response["ResponseMetadata"]["HTTPStatusCode"]
        if status == 404:
            raise InputError(f"{shown}: there is no such bucket or file. Check the URL.") from None
        if status in (401, 403):
            raise InputError(f"{shown}: S3 refuses, with HTTP status {status}. {keys}") from None
        if status >= 500 or status in (408, 429):
            raise FedmlOpsError(
                f"{shown}: S3 is unavailable or busy, with HTTP status {status}. Try again later."
            ) from None
        raise InputError(
            f"{shown}: S3 answers with HTTP status {status}. Check the URL, AWS_DEFAULT_REGION and "
            "AWS_ENDPOINT_URL_S3."
        ) from None
    except RetriesExceededError:
        raise FedmlOpsError(
            f"{shown}: the download was cut off, each time it was tried. Check the network."
        ) from None
    except (exceptions.NoCredentialsError, exceptions.PartialCredentialsError):
        raise InputError(f"{shown}: there are no credentials for S3. {keys}") from None
    except exceptions.ParamValidationError:
        raise InputError(f"{shown}: {url.parts[1]!r} cannot be a bucket's name.") from None
    except (exceptions.BotoCoreError, ValueError) as error:
        raise FedmlOpsError(
            f"{shown}: S3 cannot be used ({type(error).__name__}). Check the network, "
            "AWS_ENDPOINT_URL_S3 and AWS_PROFILE."
        ) from None
