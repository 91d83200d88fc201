package mobilize.chat.benchmark;

import static org.junit.Assert.assertEquals;
import static org.robolectric.Shadows.shadowOf;

import android.app.ActivityManager;
import android.app.Application;
import android.app.ApplicationExitInfo;
import android.content.Context;
import android.content.Intent;
import android.content.ServiceConnection;
import android.content.pm.PackageManager;
import android.net.Uri;
import android.os.BatteryManager;
import android.os.Debug;
import android.os.Looper;
import android.os.PowerManager;
import java.io.BufferedReader;
import java.io.FileOutputStream;
import java.io.InputStreamReader;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import org.junit.Test;
import org.junit.runner.RunWith;
import org.robolectric.Robolectric;
import org.robolectric.RobolectricTestRunner;
import org.robolectric.RuntimeEnvironment;
import org.robolectric.android.controller.ActivityController;
import org.robolectric.annotation.Config;
import org.robolectric.annotation.Implementation;
import org.robolectric.annotation.Implements;
import org.robolectric.shadows.ShadowActivityManager;
import org.robolectric.shadows.ShadowBuild;
import org.robolectric.shadows.ShadowEnvironment;
import org.robolectric.shadows.ShadowProcess;
import org.robolectric.util.ReflectionHelpers;

/**
 * Android's part, for desktop_phone.py, whose commands come on stdin. The app runs in Robolectric. As on a phone, each
 * service that it binds gets a process of its own, which is a JVM.
 */
@RunWith(RobolectricTestRunner.class)
@Config(sdk = 35, shadows = {DesktopPhone.InAnotherProcess.class, DesktopPhone.WithGraphics.class})
public class DesktopPhone {
    private static volatile Process child;
    private final Application app = RuntimeEnvironment.getApplication();
    private ActivityController<BenchmarkActivity> activity;
    private Intent bound;

    @Implements(value = Worker.class, isInAndroidSdk = false)
    public static class InAnotherProcess {
        @Implementation
        protected static void run(String folder, String[] sensors, int idleSeconds, Context app) {
            String[] words = System.getProperty(app == null ? "worker" : "library_worker").split("\n");
            List<String> command = new ArrayList<>(List.of(words));
            command.addAll(1, List.of("-Dfolder=" + folder, "-Didle=" + idleSeconds));
            try {
                child = new ProcessBuilder(command)
                        .redirectOutput(ProcessBuilder.Redirect.INHERIT)
                        .redirectError(ProcessBuilder.Redirect.INHERIT)
                        .start();
            } catch (Exception e) {
                throw new AssertionError(e);
            }
        }
    }

    @Implements(ActivityManager.class)
    public static class WithGraphics extends ShadowActivityManager {
        @Implementation
        protected Debug.MemoryInfo[] getProcessMemoryInfo(int[] pids) {
            return new Debug.MemoryInfo[] {new Debug.MemoryInfo() {
                @Override
                public String getMemoryStat(String name) {
                    return Map.of("summary.graphics", "300000").get(name);
                }
            }};
        }
    }

    @Test
    public void serve() throws Exception {
        ShadowBuild.setModel("Desktop");
        ReflectionHelpers.setStaticField(android.os.Build.class, "SUPPORTED_ABIS", new String[] {"x86_64"});
        ActivityManager.MemoryInfo memory = new ActivityManager.MemoryInfo();
        memory.totalMem = 8L << 30;
        shadowOf(app.getSystemService(ActivityManager.class)).setMemoryInfo(memory);
        app.sendStickyBroadcast(new Intent(Intent.ACTION_BATTERY_CHANGED)
                .putExtra(BatteryManager.EXTRA_LEVEL, 40)
                .putExtra(BatteryManager.EXTRA_SCALE, 50)
                .putExtra(BatteryManager.EXTRA_PLUGGED, BatteryManager.BATTERY_PLUGGED_USB)
                .putExtra(BatteryManager.EXTRA_TEMPERATURE, 312));
        Files.createSymbolicLink(Path.of("sdcard"), ShadowEnvironment.addExternalDir("sdcard").toPath());
        Files.createSymbolicLink(Path.of("private"), app.getNoBackupFilesDir().toPath());
        BufferedReader commands = new BufferedReader(new InputStreamReader(System.in));
        for (Files.createFile(Path.of("ready")); ; Thread.sleep(10)) {
            if (commands.ready()) {
                obey(commands.readLine().split(" ", 2));
            }
            shadowOf(Looper.getMainLooper()).idle();
            manageProcesses();
            if (activity != null && activity.get().isFinishing()) {
                activity.pause().stop().destroy();
                activity = null;
                Files.createFile(Path.of("finished"));
            }
        }
    }

    private void obey(String[] command) throws Exception {
        switch (command[0]) {
            case "loop" -> { // as Test Lab does it: by the action, with a file of another app's
                Uri file = Uri.parse("content://lab/results_scenario_1.json");
                shadowOf(app.getContentResolver()).registerOutputStream(file, new FileOutputStream(command[1]));
                Intent loop = new Intent("com.google.intent.action.TEST_LOOP")
                        .setDataAndType(file, "application/javascript");
                var found = app.getPackageManager().resolveActivity(loop, PackageManager.MATCH_DEFAULT_ONLY);
                assertEquals(BenchmarkActivity.class.getName(), found.activityInfo.name);
                activity = Robolectric.buildActivity(BenchmarkActivity.class, loop.putExtra("scenario", 1)).setup();
            }
            case "start" -> {
                assertEquals(app.getPackageName() + "/" + BenchmarkActivity.class.getName(), command[1]);
                activity = Robolectric.buildActivity(BenchmarkActivity.class).setup();
            }
            case "cover" -> activity.pause().resume();
            case "heat" -> shadowOf(app.getSystemService(PowerManager.class))
                    .setCurrentThermalStatus(Integer.parseInt(command[1]));
            default -> throw new AssertionError(command[0]);
        }
    }

    private void manageProcesses() {
        if (bound == null && (bound = shadowOf(app).getNextStartedService()) != null) {
            Robolectric.buildService(ModelService.class).create().get().onBind(bound);
        }
        Process process = child;
        if (process == null) {
            return;
        }
        int pid = (int) process.pid();
        if (ShadowProcess.wasKilled(pid)) {
            process.destroyForcibly();
        }
        if (!process.isAlive()) {
            int signal = process.exitValue() - 128;
            shadowOf(app.getSystemService(ActivityManager.class))
                    .addApplicationExitInfo("model", pid, ApplicationExitInfo.REASON_SIGNALED, signal);
            Intent ended = bound;
            child = null;
            bound = null;
            for (ServiceConnection connection : List.copyOf(shadowOf(app).getBoundServiceConnections())) {
                connection.onServiceDisconnected(ended.getComponent());
            }
        }
    }
}
