"""From a record to the page of its kind."""

from qrover.report import sweep
from qrover.report.bandits import live_bandit_page, simulation_page
from qrover.report.fit import fit_page
from qrover.report.page import Page, record_page
from qrover.report.preferences import reward_page
from qrover.report.rules import distill_page
from qrover.report.solve import solve_page
from qrover.report.train import agent_page, train_page
from qrover.storage.record import Record


def page_of(record: Record) -> Page:
    match record.kind:
        case "solve":
            return solve_page(record)
        case "fit":
            return fit_page(record)
        case "train":
            return train_page(record)
        case "sweep":
            return sweep.page(record)
        case "bandit":
            return simulation_page(record)
        case "distill":
            return distill_page(record)
        case "agent":
            return agent_page(record)
        case "reward":
            return reward_page(record)
        case "live_bandit":
            return live_bandit_page(record)
    return record_page(record, record.problem)
