package mobilize.android.internal.delivery;

import static mobilize.support.Phone.answer;
import static mobilize.support.Phone.assertFails;
import static mobilize.support.Phone.await;
import static mobilize.support.Phone.failureOf;
import static mobilize.support.Phone.setRam;
import static org.junit.Assert.assertEquals;
import static org.junit.Assert.assertFalse;
import static org.junit.Assert.assertTrue;
import static org.robolectric.Shadows.shadowOf;

import android.Manifest;
import android.app.job.JobInfo;
import android.app.job.JobParameters;
import android.app.job.JobScheduler;
import android.net.ConnectivityManager;
import android.net.NetworkInfo;
import java.nio.file.Files;
import java.util.Arrays;
import java.util.Collections;
import java.util.List;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.locks.LockSupport;
import mobilize.android.LoadOptions;
import mobilize.android.MobilizeException;
import mobilize.android.MobilizeException.Kind;
import mobilize.android.Model;
import mobilize.android.Progress;
import mobilize.android.Progress.Stage;
import mobilize.android.Source;
import mobilize.support.Known;
import mobilize.support.Server;
import org.json.JSONArray;
import org.json.JSONObject;
import org.junit.Before;
import org.junit.Rule;
import org.junit.Test;
import org.junit.runner.RunWith;
import org.robolectric.Robolectric;
import org.robolectric.RobolectricTestRunner;
import org.robolectric.annotation.Config;
import org.robolectric.annotation.ConscryptMode;
import org.robolectric.shadow.api.Shadow;
import org.robolectric.shadows.ShadowBuild;
import org.robolectric.shadows.ShadowLog;
import org.robolectric.shadows.ShadowNetworkInfo;
import org.robolectric.util.ReflectionHelpers;

/** Downloads and catalogs, from a server that drops, stalls and lies. Each bundle here has its own cap. */
@RunWith(RobolectricTestRunner.class)
@ConscryptMode(ConscryptMode.Mode.OFF)
@Config(sdk = 35)
public class DownloadTest {
    private static final int SHORT = 256;
    private static final int TALKER = 32768;

    @Rule public final mobilize.support.Phone phone = new mobilize.support.Phone();
    @Rule public final Server server = new Server(0);
    private volatile Progress latest = new Progress(Stage.LOADING, 0, 0);
    private final LoadOptions options = new LoadOptions().onProgress(progress -> latest = progress);
    private Source download;
    private Source catalog;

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
        catalog = Source.catalog("chat", server.url("catalog.json"));
    }

    private Source downloadOf(String name) throws Exception {
        return Source.download(
                "chat", server.url(name + ".litertlm"), Known.sha256(name).toUpperCase(), Known.bundle(name).length());
    }

    private void useNetwork(int type) {
        shadowOf(phone.app.getSystemService(ConnectivityManager.class)).setActiveNetworkInfo(
                ShadowNetworkInfo.newInstance(
                        NetworkInfo.DetailedState.CONNECTED, type, 0, true, NetworkInfo.State.CONNECTED));
    }

    /** One start of the app. Returns the cap of the model that it got. */
    private int start(Source source) throws Exception {
        try (Model model = phone.load(source, options)) {
            assertFalse(answer(model).isEmpty());
            return model.info.context;
        }
    }

    private List<JobInfo> jobs() {
        return phone.app.getSystemService(JobScheduler.class).getAllPendingJobs();
    }

    /** Does what Android does once a job's network is there. Returns whether the job asks to be run again. */
    private boolean runTheJob() throws Exception {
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

    private static JSONObject entry(String name) throws Exception {
        return new JSONObject().put("url", name + ".litertlm").put("sha256", Known.sha256(name))
                .put("size_bytes", Known.bundle(name).length());
    }

    private void publish(JSONObject... entries) throws Exception {
        JSONObject document = new JSONObject().put("schema", 1).put("bundles", new JSONArray(Arrays.asList(entries)));
        server.files.put("catalog.json", document.toString().getBytes());
    }

    /** Starts the app with a model that it has, and waits for its look at the catalog. */
    private int startAndCheck() throws Exception {
        int context = start(catalog);
        Known.waitUntil(() -> Thread.getAllStackTraces().values().stream()
                .noneMatch(stack -> Arrays.toString(stack).contains("scheduleUpdate")));
        return context;
    }

    @Test
    public void aBundleIsDownloadedOnceAndThenNeedsNoNetwork() throws Exception {
        assertEquals(SHORT, start(download));
        server.after();
        assertEquals(SHORT, start(download));
        assertEquals(List.of(0), server.starts());
        assertEquals(List.of(), jobs());
        assertEquals(-1, Files.mismatch(phone.file("model.litertlm"), Known.bundle("short").toPath()));
    }

    @Test
    public void itResumesAfterDropsStallsAndErrors() throws Exception {
        server.faults.addAll(Collections.nCopies(7, request -> request.send(1000)));
        server.faults.add(request -> {
            request.send(500);
            Thread.sleep(60_000);
        });
        server.faults.addAll(List.of(request -> request.head(503), request -> {}, request -> request.head(429)));
        assertEquals(SHORT, start(download));
        assertEquals(List.of(0, 1000, 2000, 3000, 4000, 5000, 6000, 7000, 7500, 7500), server.starts().subList(0, 10));
    }

    @Test
    public void aServerThatIgnoresOrBendsTheRangeDoesNoHarm() throws Exception {
        server.faults.add(request -> request.send(9000));
        for (int from : new int[] {0, 20_000, 4000}) {
            server.faults.add(request -> {
                request.from = from;
                request.send(6000);
            });
        }
        assertEquals(SHORT, start(download));
        assertEquals(List.of(0, 0, 20_000, 4000, 10_000), server.starts()); // as the server bent them
    }

    @Test
    public void aPartThatIsNotWhatItClaimsIsDownloadedAgain() throws Exception {
        server.faults.add(request -> request.send(9000));
        server.faults.add(request -> {
            request.file = new byte[request.file.length];
            request.send(9000);
        });
        assertEquals(SHORT, start(download));
        assertEquals(List.of(0, 9000, 18_000, 0), server.starts());
    }

    @Test
    public void aWrongFileIsFetchedTwiceAtMostEvenAcrossRuns() throws Exception {
        server.files.put("short.litertlm", Known.bytes("retuned"));
        server.faults.addAll(List.of(
                request -> request.send(9000), request -> request.send(Integer.MAX_VALUE),
                request -> request.send(9000), request -> request.head(403)));
        assertFails(Kind.NETWORK, "403", phone.loading(download, options));
        assertFails(Kind.DAMAGED, "SHA-256", phone.loading(download, options));
        assertEquals(List.of(0, 9000, 0, 9000, 9000), server.starts());
    }

    @Test
    public void anEntryWhoseFileIsMissingGivesWayToTheNext() throws Exception {
        server.files.remove("talker.litertlm");
        publish(entry("talker"), entry("short"));
        assertEquals(SHORT, start(catalog));
    }

    @Test
    public void anUpdateWhoseLoadsWereInterruptedIsTriedAgainInADay() throws Exception {
        publish(entry("short"));
        start(catalog);
        publish(entry("talker"));
        assertTrue(await(Model.update(phone.context, catalog, options)));
        Files.writeString(phone.file(Known.sha256("talker")).resolve("CPU.loading"), "{\"count\": 2}");
        assertEquals(SHORT, startAndCheck());
        long until = new JSONObject(Files.readString(phone.file(".rejected"))).getLong("until");
        assertEquals(24, Math.round((until - System.currentTimeMillis()) / 3.6e6));
    }

    @Test
    public void aWrongFileIsNeverLoaded() throws Exception {
        server.files.put("short.litertlm", Known.bytes("retuned"));
        assertFails(Kind.DAMAGED, "SHA-256", phone.loading(download, options));
        assertFalse(runTheJob());
        assertFails(Kind.DAMAGED, "again in a day", phone.loading(download, options));
        phone.updateTheApp(5);
        server.files.put("short.litertlm", "<html>Sign in</html>".getBytes());
        assertFails(Kind.NETWORK, "it has 20 bytes", phone.loading(download, options));
        server.files.remove("short.litertlm");
        assertFails(Kind.NETWORK, "404", phone.loading(download, options));
        server.faults.add(request -> request.head(302, "Location: " + server.url("x").replace("https", "http")));
        assertFails(Kind.NETWORK, "302", phone.loading(download, options));
        server.faults.add(request -> { // It never ends, and doesn't say so.
            request.head(200);
            while (true) {
                request.out.write(new byte[4096]);
            }
        });
        assertFails(Kind.DAMAGED, "SHA-256", phone.loading(download, options));
        assertEquals(List.of(0, 0, 0, 0, 0), server.starts());
        assertEquals(List.of(), phone.files("model.litertlm"));
    }

    @Test
    public void aServerThatStaysDownIsGivenUpAndAndroidFinishesTheDownload() throws Exception {
        server.faults.add(request -> request.send(9000));
        server.faults.addAll(Collections.nCopies(10, request -> request.head(500)));
        assertFails(Kind.NETWORK, "500", phone.loading(download, options));
        assertEquals(JobInfo.NETWORK_TYPE_UNMETERED, jobs().get(0).getNetworkType());
        assertTrue(runTheJob());
        assertFalse(runTheJob());
        assertEquals(9000, (int) server.starts().get(11));
        server.after();
        assertEquals(SHORT, start(download));
    }

    @Test
    public void aMeteredNetworkIsLeftAloneEvenInTheMiddle() throws Exception {
        useNetwork(ConnectivityManager.TYPE_MOBILE);
        server.faults.add(request -> {
            request.send(30_000);
            Known.waitUntil(() -> latest.doneBytes >= 1000);
            useNetwork(ConnectivityManager.TYPE_MOBILE);
            for (int at = 30_000; ; at++, Thread.sleep(20)) {
                request.out.write(request.file, at, 1);
                request.out.flush();
            }
        });
        var load = phone.loading(download, options);
        Known.waitUntil(() -> latest.stage == Stage.WAITING_FOR_NETWORK);
        assertEquals(List.of(), server.starts());
        useNetwork(ConnectivityManager.TYPE_WIFI);
        Known.waitUntil(() -> latest.stage == Stage.WAITING_FOR_NETWORK && latest.doneBytes >= 1000);
        assertTrue(load.cancel(true));
        assertEquals(List.of(0), server.starts());
        assertEquals(1, jobs().size());
        options.allowMetered(true);
        assertEquals(SHORT, start(download));
        assertTrue(server.starts().get(1) >= 1000);
    }

    @Test
    public void aLoadAndTheJobShareOneDownload() throws Exception {
        CountDownLatch release = new CountDownLatch(1);
        server.faults.add(request -> {
            request.send(30_000);
            release.await();
            request.out.write(request.file, 30_000, request.file.length - 30_000);
        });
        var load = phone.loading(download, options);
        Known.waitUntil(() -> latest.doneBytes > 0);
        new Thread(() -> {
            LockSupport.parkNanos(500_000_000);
            release.countDown();
        }).start();
        assertFalse(runTheJob());
        await(load).close();
        assertEquals(List.of(0), server.starts());
    }

    @Test
    public void aNewHashReplacesTheModelOnlyOnceItHasLoaded() throws Exception {
        start(download);
        assertFails(Kind.UNSUPPORTED, "newer library", phone.loading(downloadOf("future"), options));
        assertEquals(SHORT, start(download));
        assertEquals(TALKER, start(downloadOf("talker")));
        assertEquals(3, server.starts().size());
        phone.file("model.litertlm");
        await(Model.delete(phone.context, download));
        assertEquals(List.of(), phone.files("model.litertlm"));
    }

    @Test
    public void savingStorageCostsADownloadOnlyIfTheCacheIsLost() throws Exception {
        server.files.put("smol.litertlm", Known.bytes("smol"));
        options.saveStorage(true);
        String expected = phone.answer(downloadOf("smol"), options);
        double share = phone.storedBytes() / (double) Known.bundle("smol").length();
        assertTrue(share + " times the bundle", share < 1.3);
        phone.updateTheApp(5);
        assertEquals(expected, phone.answer(downloadOf("smol"), options));
        assertEquals(List.of(0), server.starts());
        Known.overwrite(phone.file(".xnnpack_cache"), 1 << 20, new byte[9]);
        assertEquals(expected, phone.answer(downloadOf("smol"), options));
        assertEquals(List.of(0, 0), server.starts());
    }

    @Test
    public void withoutItsPermissionsTheAppIsToldWhatToAdd() {
        shadowOf(phone.app).denyPermissions(Manifest.permission.ACCESS_NETWORK_STATE);
        String message = failureOf(phone.loading(download, options)).getMessage();
        assertTrue(
                message, message.contains("<uses-permission android:name=\"android.permission.ACCESS_NETWORK_STATE"));
    }

    @Test
    public void theBestEntryThatThePhoneFitsIsTaken() throws Exception {
        setRam(4_000_000_000L);
        publish(
                entry("talker").put("ram_bytes", 2_000_000_001L),
                entry("talker").put("runtime", "0.100.0").put("size_bytes", "of a later form"),
                entry("talker").put("backend", "npu"),
                entry("talker").put("cache_bytes", 1L << 40),
                entry("short").put("ram_bytes", 2_000_000_000L).put("runtime", "0.9.0").put("a later key", 1),
                entry("talker"));
        assertEquals(SHORT, start(catalog));
        await(Model.delete(phone.context, catalog));
        publish(entry("talker").put("ram_bytes", 3_000_000_000L));
        assertFails(Kind.LOW_MEMORY, "needs about 3.00 GB", phone.loading(catalog, options));
    }

    @Test
    public void aFirstEntryThatDoesNotLoadGivesWayToTheNextWhichIsThenKeptUpToDate() throws Exception {
        publish(entry("future"), entry("gpu").put("cache_bytes", 1L << 40), entry("short"));
        assertEquals(SHORT, start(catalog));
        assertFalse(await(Model.update(phone.context, catalog, options)));
        publish(entry("gpu").put("cache_bytes", 1L << 40), entry("talker"));
        assertTrue(await(Model.update(phone.context, catalog, options)));
        assertEquals(TALKER, startAndCheck());
        assertEquals(3, server.starts().size());
    }

    @Test
    public void theCatalogCanCureAModelThatNoLongerLoads() throws Exception {
        publish(entry("short").put("ram_bytes", 1_000_000_000));
        start(catalog);
        setRam(1_000_000_000);
        publish(entry("talker").put("ram_bytes", 1000));
        assertFails(Kind.LOW_MEMORY, "1.00 GB", phone.loading(catalog, options));
        assertFalse(runTheJob());
        assertEquals(TALKER, startAndCheck());
    }

    @Test
    public void deletingEndsADownload() throws Exception {
        server.faults.add(request -> {
            request.send(30_000);
            for (int at = 30_000; ; at++, Thread.sleep(20)) {
                request.out.write(request.file, at, 1);
                request.out.flush();
            }
        });
        var update = Model.update(phone.context, download, options);
        Known.waitUntil(() -> latest.doneBytes > 0);
        await(Model.delete(phone.context, download));
        Known.waitUntil(update::isCancelled);
        assertEquals(List.of(), phone.files(".partial"));
    }

    @Test
    public void anEntryThatNamesThePhoneWinsAndSetsTheBackend() throws Exception {
        ShadowBuild.setModel("Pixel 8");
        publish(entry("short"), entry("gpu").put("backend", "CPU").put("phones", new JSONArray(List.of("Pixel 8"))));
        Model model = phone.load(catalog, options);
        assertEquals(4400, model.info.context);
        assertEquals(null, model.gpuFailure);
    }

    @Test
    public void anEntrySetsTheCapUnlessTheAppDoes() throws Exception {
        publish(entry("gpu").put("backend", "cpu").put("context", 640));
        assertEquals(640, start(catalog));
        assertEquals(512, phone.load(catalog, options.context(512)).info.context);
    }

    @Test
    public void theCatalogThatMobilizeWritesIsRead() throws Exception {
        server.files.put("catalog.json",
                ("\ufeff" + Known.facts().getString("catalog").replace("\n", "\r\n")).getBytes("UTF-8"));
        server.files.put("released%20with%20a%20drafter.litertlm", Known.bytes("released with a drafter"));
        phone.load(catalog, options);
        assertEquals(List.of(0), server.starts());
    }

    @Test
    public void anUpdateArrivesInTheBackgroundAndTheOldModelGoesOnceItHasAnswered() throws Exception {
        publish(entry("short"));
        start(catalog);
        assertFalse(await(Model.update(phone.context, catalog, options)));
        publish(entry("talker"));
        Model old = phone.load(catalog, options);
        assertFalse(runTheJob());
        assertEquals(2, phone.files("model.litertlm").size());
        assertEquals(TALKER, startAndCheck());
        phone.file("model.litertlm");
        assertEquals(SHORT, old.info.context);
        assertFalse(answer(old).isEmpty());
        assertEquals(List.of(0, 0), server.starts());
    }

    @Test
    public void aBrokenCatalogLeavesTheWorkingModelAlone() throws Exception {
        publish(entry("short"));
        start(catalog);
        String whole = "{\"schema\": 1, \"bundles\": [" + entry("talker") + "]}";
        for (String text : List.of(
                "", "<html>", "[]", "{\"schema\": 1, \"bundles\": []}", "{\"schema\": 1, \"bundles\": [7]}",
                whole.replace(": 1,", ": 2,"), whole.substring(0, 60), whole.replace("sha256", "sha1"),
                whole.replace("talker.litertlm", "http://127.0.0.1/a"),
                        whole.replace("\"size_bytes\":", "\"size_bytes\":-"),
                whole + " ".repeat(1 << 20), "[".repeat(100_000))) {
            server.files.put("catalog.json", text.getBytes());
            assertFails(Kind.CATALOG, "catalog.json", Model.update(phone.context, catalog, options));
            assertEquals(SHORT, startAndCheck());
        }
        server.after();
        assertFails(Kind.NETWORK, "catalog.json", Model.update(phone.context, catalog, options));
        assertEquals(SHORT, startAndCheck());
        assertEquals(List.of(0), server.starts());
        assertFalse(ShadowLog.getLogsForTag("mobilize").isEmpty());
    }

    @Test
    public void anUpdateThatIsDamagedOrDoesNotLoadOrAnswerIsDroppedAndNotFetchedAgain() throws Exception {
        publish(entry("short"));
        start(catalog);
        server.files.get("talker.litertlm")[50_000] ^= 1;
        for (String name : List.of("talker", "future", "puppet")) {
            publish(entry(name), entry("gpu"));
            int before = server.starts().size();
            assertEquals(SHORT, startAndCheck());
            assertFalse(runTheJob());
            assertEquals(SHORT, startAndCheck());
            assertTrue(failureOf(Model.update(phone.context, catalog, options)) instanceof MobilizeException);
            assertEquals(before + 1, server.starts().size());
            assertEquals(List.of(), jobs());
            phone.file("model.litertlm");
        }
    }

    @Test
    public void anUpdateThatIsWithdrawnIsDeleted() throws Exception {
        publish(entry("short"));
        start(catalog);
        publish(entry("talker"));
        server.faults.add(request -> request.send(9000));
        server.faults.add(request -> request.head(403));
        assertFails(Kind.NETWORK, "403", Model.update(phone.context, catalog, options));
        phone.file("model.litertlm.partial");
        publish(entry("short").put("threads", 1));
        assertEquals(SHORT, startAndCheck());
        assertEquals(List.of(), phone.files("model.litertlm.partial"));
        assertEquals(1, new JSONObject(Files.readString(phone.file("current.json"))).getInt("threads"));
    }

    @Test
    public void aLostModelIsReplacedByWhatTheCatalogListsNow() throws Exception {
        publish(entry("short"));
        start(catalog);
        Known.overwrite(phone.file("model.litertlm"), 0, new byte[99]);
        server.files.remove("short.litertlm");
        publish(entry("talker"));
        assertEquals(TALKER, start(catalog));
    }
}
