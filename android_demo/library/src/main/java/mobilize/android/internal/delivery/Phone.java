package mobilize.android.internal.delivery;

import android.Manifest;
import android.app.ActivityManager;
import android.content.Context;
import android.content.pm.PackageManager;
import android.net.ConnectivityManager;
import android.os.Build;
import java.io.File;
import mobilize.android.internal.base.Shared;

/** What Android says of the phone and the app. */
final class Phone {
    final Context context;
    /** Android neither empties this folder nor backs it up. */
    final File folder;

    Phone(Context context) {
        this.context = context;
        folder = new File(context.getNoBackupFilesDir(), "mobilize");
    }

    /** The memory that an app can count on. Android ends apps long before RAM is full. */
    long appRamBytes() {
        ActivityManager.MemoryInfo memory = new ActivityManager.MemoryInfo();
        context.getSystemService(ActivityManager.class).getMemoryInfo(memory);
        return memory.totalMem == 0 ? Long.MAX_VALUE : (long) (memory.totalMem * Shared.APP_RAM_SHARE);
    }

    /** It changes when the app or the system is updated. */
    String stamp() {
        try {
            return context.getPackageManager().getPackageInfo(context.getPackageName(), 0).lastUpdateTime
                    + " " + Build.FINGERPRINT;
        } catch (PackageManager.NameNotFoundException e) {
            throw new IllegalStateException("The app is running, so it is installed", e);
        }
    }

    boolean has(String permission) {
        return context.checkSelfPermission(permission) == PackageManager.PERMISSION_GRANTED;
    }

    void requireNetworkPermissions() {
        for (String name : new String[] {Manifest.permission.INTERNET, Manifest.permission.ACCESS_NETWORK_STATE}) {
            if (!has(name)) {
                throw new IllegalStateException("To download a model, the app needs <uses-permission android:name=\""
                        + name + "\" /> in its AndroidManifest.xml.");
            }
        }
    }

    boolean mayDownload(boolean overMetered) {
        ConnectivityManager networks = context.getSystemService(ConnectivityManager.class);
        return networks.getActiveNetwork() != null && (overMetered || !networks.isActiveNetworkMetered());
    }
}
