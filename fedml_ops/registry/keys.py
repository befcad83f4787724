"""The public keys that a policy pins."""

from fedml_ops.privacy.signing import site_key
from fedml_ops.schema.settings import Settings


def site_keys(*sites: str) -> dict[str, str]:
    """The public key with which each site signs on this machine. A new name gets a new key."""
    settings = Settings.load()
    return {site: site_key(settings, site).public_key for site in sites}
