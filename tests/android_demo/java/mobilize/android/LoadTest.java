package mobilize.android;

import static mobilize.support.Phone.assertFails;
import static mobilize.support.Phone.await;
import static org.junit.Assert.assertArrayEquals;
import static org.junit.Assert.assertEquals;
import static org.junit.Assert.assertFalse;
import static org.junit.Assert.assertNotEquals;
import static org.junit.Assert.assertNull;
import static org.junit.Assert.assertTrue;

import java.io.File;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.attribute.FileTime;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Random;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.CountDownLatch;
import mobilize.android.MobilizeException.Kind;
import mobilize.android.internal.bundle.Bundle;
import mobilize.android.internal.bundle.Weights;
import mobilize.android.internal.delivery.Launcher;
import mobilize.support.Known;
import mobilize.support.Phone;
import org.json.JSONObject;
import org.junit.Rule;
import org.junit.Test;
import org.junit.runner.RunWith;
import org.robolectric.RobolectricTestRunner;
import org.robolectric.annotation.Config;
import org.robolectric.shadows.ShadowBuild;

/** Loading a file: its weight cache, the phone's memory, and a GPU that fails. This JVM has no GPU. */
@RunWith(RobolectricTestRunner.class)
@Config(sdk = 35)
public class LoadTest {
    private static final FileTime LONG_AGO = FileTime.fromMillis(1000);

    @Rule public final Phone phone = new Phone();

    private static Source known(String name) {
        return Source.file(Known.bundle(name));
    }

    /** Under a name that the runtime itself would refuse. */
    private Path copyOf(String name) throws Exception {
        return Files.write(new File(phone.app.getFilesDir(), "my \"model\".bin").toPath(), Known.bytes(name));
    }

    private Path cache() throws Exception {
        return phone.file(".xnnpack_cache");
    }

    @Test
    public void aWholeCacheIsUsedAgainEvenAfterAnUpdateOfTheApp() throws Exception {
        String first = phone.answer(known("short"));
        Files.setLastModifiedTime(cache(), LONG_AGO);
        phone.updateTheApp(5);
        assertEquals(first, phone.answer(known("short")));
        assertEquals(LONG_AGO, Files.getLastModifiedTime(cache()));
    }

    @Test
    public void zeroedBytesInTheCacheOfARealModelDoNotReachItsReply() throws Exception {
        String first = phone.answer(known("smol"));
        Known.overwrite(cache(), 20 << 20, new byte[30 << 20]);
        assertEquals(first, phone.answer(known("smol")));
    }

    @Test
    public void aCacheThatAKilledLoadLeftIsBuiltAgain() throws Exception {
        phone.answer(known("short"));
        byte[] whole = Files.readAllBytes(cache());
        Files.delete(phone.file("CPU.seal"));
        Known.overwrite(cache(), whole.length / 4, new byte[whole.length / 2]);
        phone.answer(known("short"));
        assertArrayEquals(whole, Files.readAllBytes(cache()));
    }

    @Test
    public void aCacheThatGivesAnotherTrialReplyIsBuiltAgain() throws Exception {
        phone.answer(known("short"));
        Files.setLastModifiedTime(cache(), LONG_AGO);
        Path seal = phone.file("CPU.seal");
        Files.writeString(seal, new JSONObject(Files.readString(seal)).put("trial", "Another").toString());
        phone.answer(known("short"));
        assertNotEquals(LONG_AGO, Files.getLastModifiedTime(cache()));
    }

    @Test
    public void aBundleWithTheNameSizeAndDateOfAnotherGetsItsOwnCache() throws Exception {
        String second = phone.answer(known("retuned"));
        await(Model.delete(phone.context, known("retuned")));
        Path file = copyOf("short");
        assertEquals(Files.size(file), Known.bundle("retuned").length());
        assertNotEquals(second, phone.answer(Source.file(file.toFile())));
        Known.overwrite(file, 0, Known.bytes("retuned"));
        assertEquals(second, phone.answer(Source.file(file.toFile())));
        cache();
        assertArrayEquals(Known.bytes("retuned"), Files.readAllBytes(file));
    }

    @Test
    public void theCacheOfADeletedFileGoesAndDeletingLeavesTheAppsFile() throws Exception {
        Path file = copyOf("short");
        phone.answer(Source.file(file.toFile()));
        Files.delete(file);
        assertFails(Kind.STORAGE, "doesn't exist", phone.loading(Source.file(file.toFile()), new LoadOptions()));
        assertEquals(List.of(), phone.files(".xnnpack_cache"));
        phone.answer(Source.file(copyOf("short").toFile()));
        await(Model.delete(phone.context, Source.file(file.toFile())));
        assertEquals(List.of(), phone.files(".xnnpack_cache"));
        assertTrue(Files.exists(file));
    }

    @Test
    public void loadsAtOnceBuildOneCache() throws Exception {
        List<CompletableFuture<Model>> loads = new ArrayList<>();
        for (int i = 0; i < 4; i++) {
            loads.add(phone.loading(known("short"), new LoadOptions()));
        }
        String expected = phone.answer(known("short"));
        for (CompletableFuture<Model> load : loads) {
            try (Model model = await(load)) {
                assertEquals(expected, Phone.answer(model));
            }
        }
        cache();
    }

    @Test
    public void aCancelledLoadLeavesNoModelOpen() throws Exception {
        CountDownLatch loading = new CountDownLatch(1);
        var load = phone.loading(known("smol"), new LoadOptions().onProgress(progress -> {
            if (progress.stage == Progress.Stage.CHECKING && progress.percent > 98) {
                loading.countDown();
            }
        }));
        Known.await(loading);
        Thread.sleep(100);
        assertTrue(load.cancel(true));
        phone.answer(known("smol"));
        assertEquals(0, Launcher.OPEN_BYTES.get());
    }

    @Test
    public void aDamagedBundleIsNotLoadedAndIsNoFailureOfTheGpu() throws Exception {
        for (String name : List.of("short", "gpu")) {
            Path file = copyOf(name);
            Known.damageAWeight(file);
            assertFails(
                    Kind.DAMAGED, "differ from the hash", phone.loading(Source.file(file.toFile()), new LoadOptions()));
        }
        assertEquals(List.of(), phone.files("gpu-failed.json"));
    }

    @Test
    public void aDamagedHeaderIsAnErrorAndNeverACrash() throws Exception {
        byte[] whole = Known.bytes("foreign");
        Path file = copyOf("foreign");
        int headerEnd = (whole[24] & 0xff) | (whole[25] & 0xff) << 8;
        Random random = new Random(0);
        int refused = 0;
        for (int i = 0; i < 1500; i++) {
            byte[] damaged = Arrays.copyOf(whole, 17_000); // The metadata is the first section.
            for (int changes = 1 + random.nextInt(4); changes > 0; changes--) {
                damaged[i % 2 == 0 ? random.nextInt(headerEnd) : 16_384 + random.nextInt(60)] =
                        (byte) random.nextInt(256);
            }
            Known.overwrite(file, 0, damaged);
            try {
                ModelInfo.check(file.toFile());
            } catch (MobilizeException e) {
                refused++;
            }
        }
        assertTrue(refused + " were refused", refused > 300 && refused < 1500);
    }

    @Test
    public void aBundleForALaterRuntimeIsRefused() throws Exception {
        assertFails(Kind.UNSUPPORTED, "newer library", phone.loading(known("future"), new LoadOptions()));
    }

    private boolean triesTheGpu(LoadOptions options) throws Exception {
        Path record = phone.file("gpu-failed.json");
        Files.setLastModifiedTime(record, LONG_AGO);
        try (Model model = phone.load(known("gpu"), options)) {
            assertEquals(Backend.CPU, model.backend);
            assertFalse(model.gpuFailure, model.gpuFailure.isEmpty() || model.gpuFailure.contains("ERROR: ["));
        }
        return !Files.getLastModifiedTime(record).equals(LONG_AGO);
    }

    @Test
    public void aGpuThatFailedIsRememberedUntilTheAppOrTheSystemChanges() throws Exception {
        assertFalse(phone.answer(known("gpu")).isEmpty());
        Files.setLastModifiedTime(cache(), LONG_AGO);
        assertFalse(triesTheGpu(new LoadOptions().backend(Backend.GPU)));
        assertTrue(triesTheGpu(new LoadOptions().retryGpu(true)));
        phone.updateTheApp(5);
        assertTrue(triesTheGpu(new LoadOptions()));
        ShadowBuild.setFingerprint("a later Android");
        assertTrue(triesTheGpu(new LoadOptions()));
        assertFalse(triesTheGpu(new LoadOptions()));
        assertEquals(LONG_AGO, Files.getLastModifiedTime(cache()));
        assertEquals(List.of(), phone.files("/GPU"));
        assertNull(phone.load(known("gpu"), new LoadOptions().backend(Backend.CPU)).gpuFailure);
    }

    @Test
    public void aCpuBundleNeverTriesTheGpu() throws Exception {
        Model model = phone.load(known("short"), new LoadOptions().backend(Backend.GPU));
        assertEquals(List.of(Backend.CPU), model.info.backends);
        assertNull(model.gpuFailure);
    }

    @Test
    public void twoLoadsThatEndedTheProcessAreReportedOnce() throws Exception {
        phone.answer(known("short"));
        Path mark = phone.file("CPU.seal").resolveSibling("CPU.loading");
        Files.writeString(mark, "{\"count\": 1}");
        phone.answer(known("short"));
        Files.writeString(mark, "{\"count\": 2}");
        assertFails(Kind.INTERRUPTED, "last 2 times", phone.loading(known("short"), new LoadOptions()));
        phone.answer(known("short"));
    }

    @Test
    public void aLoadCountsItselfOnDiskAndAGpuThatEndsTheProcessIsGivenUp() throws Exception {
        phone.answer(known("smol"));
        Path mark = phone.file("CPU.seal").resolveSibling("CPU.loading");
        var load = phone.loading(known("smol"), new LoadOptions());
        Known.waitUntil(() -> Files.exists(mark));
        await(load).close();
        await(Model.delete(phone.context, known("smol")));

        phone.answer(known("gpu"), new LoadOptions().backend(Backend.CPU));
        Files.writeString(phone.file("CPU.seal").resolveSibling("GPU.loading"), "{\"count\": 2}");
        assertTrue(phone.load("gpu").gpuFailure.contains("The app ended"));
    }

    @Test
    public void aModelThatMayNotFitBesideThoseThatAreOpenIsRefused() throws Exception {
        long peak = Known.facts().getLong("short_peak_bytes");
        long enough = (long) (peak / Double.parseDouble(System.getProperty("app_ram_share")));
        Phone.setRam(enough - 8);
        assertFails(Kind.LOW_MEMORY, "needs about", phone.loading(known("short"), new LoadOptions()));
        phone.answer(known("short"), new LoadOptions().ignoreMemory(true));
        Phone.setRam(enough);
        Model open = phone.load("short");
        assertFails(Kind.LOW_MEMORY, "count on about 0.00 GB", phone.loading(known("short"), new LoadOptions()));
        open.close();
        phone.load("short");
    }

    @Test
    public void theRoomThatItAsksForIsWhatMobilizeReckons() throws Exception {
        JSONObject sizes = Known.facts().getJSONObject("cache_bytes");
        for (String name : List.of("short", "wide", "foreign", "guessing")) {
            Weights weights = new Weights(Bundle.read(Known.bundle(name)));
            assertEquals(name, sizes.getJSONObject(name).getLong("cpu"), weights.cacheBytes(Backend.CPU));
            assertEquals(name, sizes.getJSONObject(name).getLong("gpu"), weights.cacheBytes(Backend.GPU));
        }
    }
}
