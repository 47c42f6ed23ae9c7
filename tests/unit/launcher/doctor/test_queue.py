import pytest

from torchpass_launcher.config.settings import Settings, SparesSettings
from torchpass_launcher.doctor.script.request import Request
from torchpass_launcher.doctor.slurm_site import Site, check_fit, check_site


@pytest.mark.parametrize(("switch", "said"), [("none", "spares come from"), ("hpe_slingshot", "Slingshot")])
def test_the_doctor_says_why_a_fabric_rules_out_the_queue(switch, said):
    site = Site({"SwitchType": f"switch/{switch}"}, {"spare": {"State": "UP"}})
    findings = check_site(site, Settings(spares=SparesSettings(partition="spare")), None)

    assert sum(said in finding.text for finding in findings) == 1


@pytest.mark.parametrize(
    ("options", "added", "fixes"),
    [
        ("--nodes=4 --segment=4 --torchpass-spares=1", 1, ["Give --torchpass-spares=4."]),
        ("--nodes=5 --segment=2", 0, ["Give --nodes=6, and add 1 to torchpass-run's --spares."]),
        ("--nodes=4 --segment=2 --torchpass-spares=2", 2, []),
        ("--nodes=3 --segment=4", 0, []),
    ],
)
def test_the_doctor_gives_the_count_that_makes_whole_segments(options, added, fixes):
    request = Request(f"#!/bin/bash\n#SBATCH {options}\n", {}, [])

    assert [finding.fix for finding in check_fit(Site(has_plugin=True), request, added, None)] == fixes
