import pytest

from torchpass_launcher.config.settings import Settings, SparesSettings
from torchpass_launcher.doctor.slurm_site import Site, check_site


@pytest.mark.parametrize(("switch", "said"), [("none", "spares come from"), ("hpe_slingshot", "Slingshot")])
def test_the_doctor_says_why_a_fabric_rules_out_the_queue(switch, said):
    site = Site({"SwitchType": f"switch/{switch}"}, {"spare": {"State": "UP"}})
    findings = check_site(site, Settings(spares=SparesSettings(partition="spare")), None)

    assert sum(said in finding.text for finding in findings) == 1
