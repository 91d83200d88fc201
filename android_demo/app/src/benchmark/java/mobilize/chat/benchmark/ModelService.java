package mobilize.chat.benchmark;

import android.app.Service;
import android.content.Intent;
import android.os.Binder;
import android.os.IBinder;
import android.os.Process;

/** Runs one job, in a process of its own that ends with it. */
public final class ModelService extends Service {
    static final String FOLDER = "folder";
    static final String SENSORS = "sensors";
    static final String IDLE_SECONDS = "idle_s";
    static final String USES_LIBRARY = "uses_library";
    /** As much as the runner's main thread has. */
    private static final long STACK_BYTES = 8 << 20;

    @Override
    public IBinder onBind(Intent job) {
        Runnable work = () -> Worker.run(
                job.getStringExtra(FOLDER), job.getStringArrayExtra(SENSORS), job.getIntExtra(IDLE_SECONDS, 0),
                job.getBooleanExtra(USES_LIBRARY, false) ? getApplicationContext() : null);
        new Thread(null, work, "worker", STACK_BYTES).start();
        return new Binder();
    }

    @Override
    public void onDestroy() {
        Process.killProcess(Process.myPid());
    }
}
