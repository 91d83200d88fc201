"""Runs a bundle on a phone: push, benchmark, chat and report. docs/devices.md is the manual."""

from mobilize.device.benchmarking.run import bench
from mobilize.device.card import model_card
from mobilize.device.farms.choice import choose
from mobilize.device.farms.game_loop import prepare_test_lab, read_test_lab
from mobilize.device.farms.run import farm
from mobilize.device.results.comparison import compare
from mobilize.device.results.files import read_results
from mobilize.device.results.report import write_report
from mobilize.device.results.result import Result
from mobilize.device.targets.base import Device
from mobilize.device.targets.discovery import connect, list_devices
from mobilize.device.targets.doctor import doctor
from mobilize.device.targets.models import clean, load, push

__all__ = [
    "Device",
    "Result",
    "bench",
    "choose",
    "clean",
    "compare",
    "connect",
    "doctor",
    "farm",
    "list_devices",
    "load",
    "model_card",
    "prepare_test_lab",
    "push",
    "read_results",
    "read_test_lab",
    "write_report",
]
