"""Short ways to write releases and plans."""

from fedml_ops.privacy.calibration import calibrate
from fedml_ops.protocol.release import Release, SitePlan, SiteSize


def steps(q, sigma, count, kind="gradient"):
    sampler = "full" if q == 1 else "poisson"
    return Release(
        kind=kind, round=1, steps=count, sampler=sampler, sampling_rate=q, sigma=sigma, clip=1
    )


def costing(epsilon, q=1, count=1, kind="gradient", parts=1):
    """`parts` releases that cost `epsilon` together."""
    sigma = calibrate((steps(q, 0, count),) * parts, epsilon=epsilon, delta=1e-5, accountant="pld")
    return (steps(q, sigma, count, kind),) * parts


def plan(releases, site="ward", validation_share=0.2):
    return SitePlan(
        site=site,
        size=SiteSize(train=1000, validation=200),
        unit="record",
        validation_share=validation_share,
        delta=1e-5,
        accountant="pld",
        releases=releases,
    )
