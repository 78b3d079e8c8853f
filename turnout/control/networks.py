"""The present network and the named ones, as the front ends show them."""

from turnout.config.model import Config
from turnout.control.messages import NetworkInfo, Networks
from turnout.core.networks import Attachment


def networks_of(config: Config, attachment: Attachment) -> Networks:
    uplinks = attachment.uplinks
    report = Networks(
        revision=config.revision,
        uplinks=list(uplinks),
        problem=attachment.problem,
        networks=[
            NetworkInfo(name, list(each.gateway_macs), each.ssid, each.holds(attachment))
            for name, each in config.networks.items()
        ],
    )
    macs = list(dict.fromkeys(each.gateway_mac for each in uplinks if each.gateway_mac))
    if attachment.problem:
        report.naming_problem = f"the network is not identified, since {attachment.problem}"
    elif bare := [each.link for each in uplinks if not each.gateway_mac]:
        report.naming_problem = f"{bare[0]} has no router with a MAC to know it by"
    elif len(macs) > 1 and len({each.link for each in uplinks}) > 1:
        report.naming_problem = "this machine is on several networks: disconnect from all but one"
    else:
        report.gateway_mac = macs
    return report
