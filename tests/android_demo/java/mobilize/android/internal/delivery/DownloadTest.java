package mobilize.android.internal.delivery;

import static mobilize.support.Phone.assertFails;
import static mobilize.support.Phone.await;
import static mobilize.support.Phone.failureOf;
import static org.junit.Assert.assertEquals;
import static org.junit.Assert.assertFalse;
import static org.junit.Assert.assertTrue;
import static org.robolectric.Shadows.shadowOf;

import android.Manifest;
import android.app.job.JobInfo;
import android.net.ConnectivityManager;
import java.nio.file.Files;
import java.util.Collections;
import java.util.List;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.locks.LockSupport;
import mobilize.android.MobilizeException.Kind;
import mobilize.android.Model;
import mobilize.android.Progress.Stage;
import mobilize.support.Known;
import org.junit.Test;
import org.junit.runner.RunWith;
import org.robolectric.RobolectricTestRunner;
import org.robolectric.annotation.Config;
import org.robolectric.annotation.ConscryptMode;

/** Downloading one bundle. */
@RunWith(RobolectricTestRunner.class)
@ConscryptMode(ConscryptMode.Mode.OFF)
@Config(sdk = 35)
public class DownloadTest extends OnlinePhone {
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
}
