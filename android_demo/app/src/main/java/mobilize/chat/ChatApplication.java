package mobilize.chat;

import android.app.ActivityManager;
import android.app.Application;
import android.content.pm.PackageManager;
import java.io.File;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Scanner;
import mobilize.chat.engine.Bot;
import mobilize.chat.engine.Calculator;
import mobilize.chat.engine.ChatController;
import mobilize.chat.engine.ModelStore;
import mobilize.chat.engine.PackedBundle;
import mobilize.chat.engine.Tool;

/** Holds the controller, so that the model and a running reply outlive an Activity that is rotated. */
public final class ChatApplication extends Application {
    private ChatController controller;
    private int activities;

    void onActivityCreated() {
        activities++;
    }

    /** Frees the model when the last Activity finishes. Android may destroy one after the next has started. */
    void onActivityDestroyed(boolean finishing) {
        if (--activities == 0 && finishing) {
            controller().close();
        }
    }

    ChatController controller() {
        if (controller == null) {
            File files = getNoBackupFilesDir();
            PackedBundle packed = packedBundle();
            File pushed = new File(getString(R.string.pushed_folder), getString(R.string.bundle_name));
            ModelStore store = new ModelStore(files, packed == null ? pushed : null, packed, installedAt());
            ActivityManager.MemoryInfo memory = new ActivityManager.MemoryInfo();
            getSystemService(ActivityManager.class).getMemoryInfo(memory);
            controller = new ChatController(files, store, bot(), memory.totalMem);
        }
        return controller;
    }

    private Bot bot() {
        List<Tool> tools = new ArrayList<>();
        if (getResources().getBoolean(R.bool.offers_tools)) {
            tools.add(new Calculator()); // Add your own here.
        }
        try (Scanner text = new Scanner(getResources().openRawResource(R.raw.system_message), "UTF-8")) {
            String system = text.useDelimiter("\\A").hasNext() ? text.next() : "";
            float penalty = Float.parseFloat(getString(R.string.repetition_penalty));
            return new Bot(system, tools, getResources().getBoolean(R.bool.greedy), penalty);
        }
    }

    /** The bundle installed with the app, or null. The assets of install-time packs are among the app's own. */
    private PackedBundle packedBundle() {
        String[] parts = getResources().getStringArray(R.array.bundle_assets);
        if (parts.length == 0) {
            return null;
        }
        return new PackedBundle(
                getAssets()::open,
                Arrays.asList(parts),
                getString(R.string.bundle_name),
                getString(R.string.bundle_sha256),
                Long.parseLong(getString(R.string.bundle_bytes)),
                Long.parseLong(getString(R.string.weight_cache_bytes)));
    }

    private long installedAt() {
        try {
            return getPackageManager().getPackageInfo(getPackageName(), 0).lastUpdateTime;
        } catch (PackageManager.NameNotFoundException e) {
            throw new IllegalStateException("The app is running, so it is installed", e);
        }
    }
}
