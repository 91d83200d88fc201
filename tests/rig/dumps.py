"""What Android's services print, in the formats of their `dump` methods, with invented values."""

# As PackageManagerShellCommand and ActivityManagerShellCommand answer.
PM = """echo "pm $*" >> /rig/calls
case $1 in
  install) {install};;
  path) [ -e /rig/base.apk ] && echo "package:/data/app/$2-1/base.apk";;
esac"""
AM = """echo "am $*" >> /rig/calls
echo "Starting: Intent { cmp=$4 }"
[ -e /rig/base.apk ] || printf 'Error type 3\\nError: Activity class {%s} does not exist.\\n' "$4" >&2"""


def props(serial, model, abi="x86_64", api_level=34):
    values = {
        "ro.build.version.release": {25: "7.1.2", 34: "14"}[api_level],
        "ro.build.version.sdk": api_level,
        "ro.product.cpu.abi": abi,
        "ro.product.cpu.abilist": abi,
        "ro.product.manufacturer": "Debian",
        "ro.product.model": model,
        "ro.serialno": serial,
        "ro.soc.manufacturer": "Test",
        "ro.soc.model": "Rig",
    }
    return "".join(f"[{key}]: [{value}]\n" for key, value in values.items())


def thermal(status=0, skin=31.5):
    """ThermalManagerService, Android 10 and later."""
    return f"""IsStatusOverride: false
ThermalEventListeners:
\tcallbacks: 1
ThermalStatusListeners:
\tcallbacks: 1
Thermal Status: {status}
Cached temperatures:
\tTemperature{{mValue=20.0, mType=3, mName=skin, mStatus=0}}
HAL Ready: true
HAL connection:
\tThermalHAL 2.0 connected: yes
Current temperatures from HAL:
\tTemperature{{mValue=44.25, mType=0, mName=cpu0, mStatus=0}}
\tTemperature{{mValue=47.0, mType=0, mName=cpu1, mStatus=0}}
\tTemperature{{mValue=NaN, mType=1, mName=gpu, mStatus=0}}
\tTemperature{{mValue=3950.0, mType=6, mName=vbat, mStatus=0}}
\tTemperature{{mValue={skin}, mType=3, mName=skin, mStatus={status}}}
Current cooling devices from HAL:
\tCoolingDevice{{mValue=0, mType=2, mName=cpufreq}}
"""


def battery(level=81, usb=True):
    """BatteryService, Android 8 and later."""
    return f"""Current Battery Service state:
  AC powered: false
  USB powered: {str(usb).lower()}
  Wireless powered: false
  Max charging current: 500000
  Max charging voltage: 5000000
  Charge counter: 3240000
  status: {2 if usb else 3}
  health: 2
  present: true
  level: {level}
  scale: 100
  voltage: 4120
  temperature: 287
  technology: Li-ion
"""
