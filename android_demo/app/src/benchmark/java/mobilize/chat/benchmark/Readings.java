package mobilize.chat.benchmark;

import android.app.ActivityManager;
import android.content.Context;
import android.content.Intent;
import android.content.IntentFilter;
import android.os.BatteryManager;
import android.os.Build;
import android.os.Debug;
import android.os.PowerManager;
import java.io.File;
import java.io.IOException;
import java.util.ArrayList;
import java.util.Collections;
import java.util.List;
import java.util.Scanner;
import mobilize.chat.Json;
import org.json.JSONObject;

/** What Android tells an app that has no permission. A reading that it doesn't give is null. */
final class Readings {
    private static final String FREQUENCY = "/sys/devices/system/cpu/cpufreq/policy%d/scaling_cur_freq";
    private static final int MAX_CORES = 32;

    private final Context context;
    private final PowerManager power;
    private final ActivityManager activities;

    Readings(Context context) {
        this.context = context;
        power = context.getSystemService(PowerManager.class);
        activities = context.getSystemService(ActivityManager.class);
    }

    /** By the names that `getprop` has for them. */
    JSONObject properties() {
        return Json.object(
                "ro.product.model", Build.MODEL,
                "ro.product.manufacturer", Build.MANUFACTURER,
                "ro.product.cpu.abi", Build.SUPPORTED_ABIS[0],
                "ro.hardware", Build.HARDWARE,
                "ro.soc.manufacturer", NewerAndroid.socManufacturer(),
                "ro.soc.model", NewerAndroid.socModel(),
                "ro.build.version.release", Build.VERSION.RELEASE,
                "ro.build.version.sdk", String.valueOf(Build.VERSION.SDK_INT));
    }

    long ramBytes() {
        ActivityManager.MemoryInfo memory = new ActivityManager.MemoryInfo();
        activities.getMemoryInfo(memory);
        return memory.totalMem;
    }

    JSONObject battery() {
        Intent battery = batteryState();
        int level = battery.getIntExtra(BatteryManager.EXTRA_LEVEL, -1);
        int scale = battery.getIntExtra(BatteryManager.EXTRA_SCALE, 0);
        if (level < 0 || scale <= 0 || !battery.getBooleanExtra(BatteryManager.EXTRA_PRESENT, true)) {
            return null;
        }
        boolean charging = battery.getIntExtra(BatteryManager.EXTRA_PLUGGED, 0) != 0;
        return Json.object("percent", 100 * level / scale, "charging", charging, "saver", power.isPowerSaveMode());
    }

    boolean screenIsOn() {
        return power.isInteractive();
    }

    /** Records the heat and the state of power, and returns whether the phone is throttling. */
    boolean noteConditions(Record record) throws IOException {
        Integer status = NewerAndroid.thermalStatus(power);
        Intent battery = batteryState();
        Double degrees = battery.hasExtra(BatteryManager.EXTRA_TEMPERATURE)
                ? Double.valueOf(battery.getIntExtra(BatteryManager.EXTRA_TEMPERATURE, 0) / 10.0)
                : null;
        record.write(
                "conditions",
                "thermal_status", status,
                "temperatures", Json.object("battery", degrees),
                "screen_on", screenIsOn(),
                "battery_saver", power.isPowerSaveMode());
        return status != null && status > 0;
    }

    /** Android gives a new figure for a process only every five minutes, and holds the process up to get it. */
    void noteGraphics(Record record, int pid) throws IOException {
        Debug.MemoryInfo[] memory = activities.getProcessMemoryInfo(new int[] {pid});
        String kilobytes = memory == null || memory.length == 0 ? null : memory[0].getMemoryStat("summary.graphics");
        if (kilobytes != null) {
            boolean mali = new File("/dev/mali0").exists();
            record.write("graphics", "bytes", Long.parseLong(kilobytes) * 1024, "mali", mali);
        }
    }

    /** How a process ended that the app didn't end itself. */
    void noteDeath(Record record, int pid) throws IOException, InterruptedException {
        record.write("died", "signal", NewerAndroid.fatalSignal(activities, pid));
    }

    /** The files of the clusters' frequencies that this phone lets an app read. */
    static String[] sensors() {
        List<String> readable = new ArrayList<>();
        for (int core = 0; core < MAX_CORES; core++) {
            File file = new File(FREQUENCY.replace("%d", String.valueOf(core)));
            if (file.canRead()) {
                readable.add(file.getPath());
            }
        }
        return readable.toArray(new String[0]);
    }

    /** An app can read its own lines of the system's log, and the reports of its own crashes. */
    static String logcat(long sinceMillis, String... selection) {
        List<String> command = new ArrayList<>();
        Collections.addAll(command, "logcat", "-d", "-v", "threadtime", "-T", sinceMillis / 1000 + ".000");
        Collections.addAll(command, selection);
        try (Scanner text = new Scanner(new ProcessBuilder(command).start().getInputStream(), "UTF-8")) {
            return text.useDelimiter("\\A").hasNext() ? text.next() : "";
        } catch (IOException e) {
            return "";
        }
    }

    private Intent batteryState() {
        Intent latest = context.registerReceiver(null, new IntentFilter(Intent.ACTION_BATTERY_CHANGED));
        return latest == null ? new Intent() : latest;
    }
}
