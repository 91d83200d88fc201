package mobilize.android.internal.delivery;

import static mobilize.support.Phone.answer;
import static org.junit.Assert.assertFalse;
import static org.junit.Assert.assertTrue;
import static org.robolectric.Shadows.shadowOf;

import android.Manifest;
import android.app.job.JobInfo;
import android.app.job.JobParameters;
import android.app.job.JobScheduler;
import android.net.ConnectivityManager;
import android.net.NetworkInfo;
import java.util.List;
import mobilize.android.LoadOptions;
import mobilize.android.Model;
import mobilize.android.Progress;
import mobilize.android.Progress.Stage;
import mobilize.android.Source;
import mobilize.support.Known;
import mobilize.support.Server;
import org.junit.Before;
import org.junit.Rule;
import org.robolectric.Robolectric;
import org.robolectric.shadow.api.Shadow;
import org.robolectric.shadows.ShadowNetworkInfo;
import org.robolectric.util.ReflectionHelpers;

/** A phone, and a server that drops, stalls and lies. Each bundle there has its own cap. */
public abstract class OnlinePhone {
    static final int SHORT = 256;
    static final int TALKER = 32768;

    @Rule public final mobilize.support.Phone phone = new mobilize.support.Phone();
    @Rule public final Server server = new Server(0);
    volatile Progress latest = new Progress(Stage.LOADING, 0, 0);
    final LoadOptions options = new LoadOptions().onProgress(progress -> latest = progress);
    Source download;

    @Before
    public void online() throws Exception {
        Http.timeoutMillis = 1500;
        Http.retryMillis = 2;
        shadowOf(phone.app).grantPermissions(Manifest.permission.INTERNET, Manifest.permission.ACCESS_NETWORK_STATE);
        useNetwork(ConnectivityManager.TYPE_WIFI);
        for (String name : List.of("short", "talker", "puppet", "future", "gpu")) {
            server.files.put(name + ".litertlm", Known.bytes(name));
        }
        download = downloadOf("short");
    }

    Source downloadOf(String name) throws Exception {
        return Source.download(
                "chat", server.url(name + ".litertlm"), Known.sha256(name).toUpperCase(), Known.bundle(name).length());
    }

    void useNetwork(int type) {
        shadowOf(phone.app.getSystemService(ConnectivityManager.class)).setActiveNetworkInfo(
                ShadowNetworkInfo.newInstance(
                        NetworkInfo.DetailedState.CONNECTED, type, 0, true, NetworkInfo.State.CONNECTED));
    }

    /** One start of the app. Returns the cap of the model that it got. */
    int start(Source source) throws Exception {
        try (Model model = phone.load(source, options)) {
            assertFalse(answer(model).isEmpty());
            return model.info.context;
        }
    }

    List<JobInfo> jobs() {
        return phone.app.getSystemService(JobScheduler.class).getAllPendingJobs();
    }

    /** Does what Android does once a job's network is there. Returns whether the job asks to be run again. */
    boolean runTheJob() throws Exception {
        Known.waitUntil(() -> jobs().size() == 1);
        JobInfo job = jobs().get(0);
        DownloadJob service = (DownloadJob) Robolectric.setupService(
                Class.forName(job.getService().getClassName()).asSubclass(DownloadJob.class));
        phone.app.getPackageManager().getServiceInfo(job.getService(), 0);
        JobParameters parameters = Shadow.newInstanceOf(JobParameters.class);
        ReflectionHelpers.setField(parameters, "extras", job.getExtras());
        assertTrue(service.onStartJob(parameters));
        Known.waitUntil(() -> shadowOf(service).getIsJobFinished());
        return shadowOf(service).getIsRescheduleNeeded();
    }
}
