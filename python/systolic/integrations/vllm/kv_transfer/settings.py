"""What --kv-transfer-config says to the connector."""

import dataclasses
import ipaddress
from typing import Any

CONNECTOR = "SystolicConnector"
MODULE = "systolic.integrations.vllm.kv_transfer.connector"


@dataclasses.dataclass(frozen=True)
class Settings:
    """The fields of `kv_connector_extra_config`."""

    host: str = "127.0.0.1"
    """This host's address, where a prefill server's workers listen."""
    prefill_networks: tuple[str, ...] = ("127.0.0.0/8", "::1")
    """Where a decode server may fetch from. Any client can name an address, and what is fetched enters the cache."""
    kv_lease_duration: float = 120
    """For how many seconds pages wait for their decoder."""

    @classmethod
    def of(cls, config: Any) -> "Settings":
        given, names = config.kv_transfer_config.kv_connector_extra_config, list(cls.__dataclass_fields__)
        if unknown := sorted(given.keys() - names):
            raise ValueError(f"kv_connector_extra_config has {unknown}, but {CONNECTOR} takes only {names}")
        return cls(**given)

    def __post_init__(self) -> None:
        if not _parses(ipaddress.ip_address, self.host) or ipaddress.ip_address(self.host).is_unspecified:
            raise ValueError(f'"host" must be the IP address by which decoders reach this host, but got {self.host!r}')
        networks = self.prefill_networks
        if not isinstance(networks, (list, tuple)) or not all(_parses(ipaddress.ip_network, one) for one in networks):
            raise ValueError(f'"prefill_networks" must be a list such as ["10.8.0.0/16"], but got {networks!r}')
        if not isinstance(self.kv_lease_duration, (int, float)) or not self.kv_lease_duration > 0:
            raise ValueError(f'"kv_lease_duration" must be a positive number, but got {self.kv_lease_duration!r}')

    def check_source(self, host: str) -> None:
        address = ipaddress.ip_address(host)
        if not any(address in ipaddress.ip_network(network) for network in self.prefill_networks):
            raise ValueError(f'{address} is not in "prefill_networks" of kv_connector_extra_config')


def _parses(parse: Any, text: object) -> bool:
    try:
        return isinstance(text, str) and bool(parse(text))
    except ValueError:
        return False
