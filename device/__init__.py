"""Bundle to phone: push it, measure it, talk to it, and report on it. docs/devices.md is the manual."""

from mobilize.device.benchmark import bench
from mobilize.device.chatting import load
from mobilize.device.comparison import compare
from mobilize.device.discovery import connect, list_devices
from mobilize.device.rack import farm
from mobilize.device.report import write_report
from mobilize.device.result import Result, read_results
from mobilize.device.target import Device
from mobilize.device.upkeep import clean, doctor, push

__all__ = [
    "Device",
    "Result",
    "bench",
    "clean",
    "compare",
    "connect",
    "doctor",
    "farm",
    "list_devices",
    "load",
    "push",
    "read_results",
    "write_report",
]
