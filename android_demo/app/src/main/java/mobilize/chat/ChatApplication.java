package mobilize.chat;

import android.app.ActivityManager;
import android.app.Application;
import android.content.pm.PackageManager;
import java.io.File;
import java.util.Collections;
import java.util.List;
import mobilize.chat.engine.Calculator;
import mobilize.chat.engine.ChatController;
import mobilize.chat.engine.ModelStore;
import mobilize.chat.engine.Tool;

/** Holds the controller, so that the model and a running reply outlive an Activity that is rotated. */
public final class ChatApplication extends Application {
    private ChatController controller;
    private int activities;

    void onActivityCreated() {
        activities++;
    }

    /** Android may destroy a closed Activity after the next one has started. The model then stays loaded. */
    void onActivityDestroyed(boolean finishing) {
        if (--activities == 0 && finishing) {
            controller().close();
        }
    }

    ChatController controller() {
        if (controller == null) {
            String name = getString(R.string.bundle_name);
            boolean embedded = getResources().getBoolean(R.bool.bundle_embedded);
            File files = getNoBackupFilesDir();
            ModelStore store = new ModelStore(
                    files,
                    getCacheDir(),
                    embedded ? null : new File(getString(R.string.pushed_folder), name),
                    embedded ? new Sources.Asset(getAssets(), name) : null,
                    installedAt());
            ActivityManager.MemoryInfo memory = new ActivityManager.MemoryInfo();
            getSystemService(ActivityManager.class).getMemoryInfo(memory);
            List<Tool> tools = Collections.<Tool>singletonList(new Calculator()); // Add your own here.
            controller = new ChatController(files, store, tools, memory.totalMem);
        }
        return controller;
    }

    private long installedAt() {
        try {
            return getPackageManager().getPackageInfo(getPackageName(), 0).lastUpdateTime;
        } catch (PackageManager.NameNotFoundException e) {
            throw new IllegalStateException("The app is running, so it is installed", e);
        }
    }
}
