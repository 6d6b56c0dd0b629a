"""The Timing tab: a section for races, and one for profiles."""

from workbench.reporting.profiled import PROFILE_SECTION
from workbench.views.common.sections import Section, Sections
from workbench.views.timing.profiles import ProfileSection
from workbench.views.timing.race import TimingView

SECTIONS = {
    "Race a sampler or environment": Section(TimingView, "Time yours beside torch's and ours."),
    PROFILE_SECTION: Section(ProfileSection, "See where your training's time goes."),
}


class TimingTab(Sections):
    """Opens on the race."""

    sections = SECTIONS
