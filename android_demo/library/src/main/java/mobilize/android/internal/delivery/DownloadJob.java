package mobilize.android.internal.delivery;

import android.Manifest;
import android.app.job.JobInfo;
import android.app.job.JobParameters;
import android.app.job.JobScheduler;
import android.app.job.JobService;
import android.content.ComponentName;
import android.os.PersistableBundle;
import android.util.Log;
import java.io.IOException;
import java.util.Map;
import java.util.concurrent.CancellationException;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.atomic.AtomicBoolean;
import mobilize.android.MobilizeException;
import mobilize.android.internal.base.Threads;

/** Has Android finish a download, even if the app's process ends. */
public final class DownloadJob extends JobService {
    private static final String SLOT = "slot";
    private static final String SHA256 = "sha256";
    private static final String METERED = "metered";

    private final Map<Integer, AtomicBoolean> stops = new ConcurrentHashMap<>();

    static void schedule(Slot slot, Entry entry, boolean overMetered) {
        JobScheduler scheduler = slot.phone.context.getSystemService(JobScheduler.class);
        JobInfo pending = scheduler.getPendingJob(idOf(slot));
        if (pending != null
                && entry.sha256.equals(pending.getExtras().getString(SHA256))
                && overMetered == pending.getExtras().getBoolean(METERED)) {
            return; // Scheduling it again would interrupt it.
        }
        PersistableBundle extras = new PersistableBundle();
        extras.putString(SLOT, slot.folder.getName());
        extras.putString(SHA256, entry.sha256);
        extras.putBoolean(METERED, overMetered);
        scheduler.schedule(new JobInfo.Builder(idOf(slot), new ComponentName(slot.phone.context, DownloadJob.class))
                .setRequiredNetworkType(overMetered ? JobInfo.NETWORK_TYPE_ANY : JobInfo.NETWORK_TYPE_UNMETERED)
                .setPersisted(slot.phone.has(Manifest.permission.RECEIVE_BOOT_COMPLETED))
                .setBackoffCriteria(JobInfo.DEFAULT_INITIAL_BACKOFF_MILLIS, JobInfo.BACKOFF_POLICY_LINEAR)
                .setExtras(extras)
                .build());
    }

    static void cancel(Slot slot) {
        slot.phone.context.getSystemService(JobScheduler.class).cancel(idOf(slot));
    }

    /** Negative, to keep clear of the ids that WorkManager counts up. */
    private static int idOf(Slot slot) {
        return slot.folder.getName().hashCode() | Integer.MIN_VALUE;
    }

    @Override
    public boolean onStartJob(JobParameters job) {
        AtomicBoolean stop = new AtomicBoolean();
        stops.put(job.getJobId(), stop);
        Threads.BACKGROUND.execute(() -> {
            boolean again = false;
            try {
                Slot slot = new Slot(new Phone(getApplicationContext()), job.getExtras().getString(SLOT));
                Entry entry = slot.wanted();
                if (entry != null) {
                    Task task = new Task(stop::get, progress -> {});
                    new Download(slot, entry, job.getExtras().getBoolean(METERED), task).into(slot.install(entry));
                }
            } catch (CancellationException e) {
                again = stop.get();
            } catch (IOException | MobilizeException e) {
                Log.w(Loader.LOG_TAG, "The model's download failed", e);
                again = e instanceof MobilizeException failure
                        && failure.kind == MobilizeException.Kind.NETWORK
                        && !(e instanceof Http.Refusal);
            }
            jobFinished(job, again);
        });
        return true;
    }

    @Override
    public boolean onStopJob(JobParameters job) {
        stops.getOrDefault(job.getJobId(), new AtomicBoolean()).set(true);
        return true;
    }
}
