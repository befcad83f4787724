"""S3 when it misbehaves, played by a server on loopback."""

import pytest

import fedml_ops
from tests.support import http_server


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (503, "unavailable or busy, with HTTP status 503"),
        (403, "AWS_ACCESS_KEY_ID"),
        ("cut", "cut off"),
    ],
)
def test_s3_is_asked_for_the_very_key_and_its_fault_is_named(fault, message, pipeline, monkeypatch):
    pytest.importorskip("boto3")
    asked = set()

    def s3(request):
        asked.add(request.path)
        request.send_response(200 if fault == "cut" else fault)
        request.send_header("Content-Length", "999" if fault == "cut" else "0")
        request.end_headers()

    with http_server(s3) as address:
        monkeypatch.setenv("AWS_ENDPOINT_URL_S3", address)
        monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test")
        monkeypatch.setattr("time.sleep", lambda seconds: None)
        with pytest.raises(fedml_ops.FedmlOpsError, match=rf"^s3://team/a//\./b\.csv: .*{message}"):
            fedml_ops.check(pipeline, overrides={"data.files": "s3://team/a//./b.csv"})
    assert asked == {"/team/a//./b.csv"}
