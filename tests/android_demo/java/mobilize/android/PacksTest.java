package mobilize.android;

import static mobilize.support.Phone.assertFails;
import static mobilize.support.Phone.await;
import static org.junit.Assert.assertArrayEquals;
import static org.junit.Assert.assertEquals;
import static org.junit.Assert.assertFalse;
import static org.junit.Assert.assertNotEquals;
import static org.junit.Assert.assertTrue;

import java.io.File;
import java.io.FileOutputStream;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.attribute.FileTime;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Random;
import java.util.concurrent.CompletableFuture;
import java.util.zip.CRC32;
import java.util.zip.ZipEntry;
import java.util.zip.ZipOutputStream;
import mobilize.android.MobilizeException.Kind;
import mobilize.android.Progress.Stage;
import mobilize.support.Known;
import mobilize.support.Phone;
import org.json.JSONArray;
import org.json.JSONObject;
import org.junit.Rule;
import org.junit.Test;
import org.junit.runner.RunWith;
import org.robolectric.RobolectricTestRunner;
import org.robolectric.annotation.Config;

/** The first start of an app that came with its bundle, and the starts after a kill, an update or damage. */
@RunWith(RobolectricTestRunner.class)
@Config(sdk = 35)
public class PacksTest {
    @Rule public final Phone phone = new Phone();
    private final List<Integer> copied = new ArrayList<>();
    private final LoadOptions watching = new LoadOptions().onProgress(progress -> {
        if (progress.stage == Stage.COPYING) {
            copied.add(progress.percent);
        }
    });

    static JSONObject listing(String name) throws Exception {
        return new JSONObject()
                .put("schema", 1)
                .put("sha256", Known.sha256(name))
                .put("size_bytes", Known.bundle(name).length())
                .put("parts", new JSONArray(List.of("0", "1", "2")));
    }

    static void install(Phone phone, JSONObject listing, byte[] whole, int parts) throws Exception {
        File archive = File.createTempFile("packs", ".apk");
        try (ZipOutputStream zip = new ZipOutputStream(new FileOutputStream(archive))) {
            store(zip, "mobilize-packs.json", listing.toString().getBytes());
            for (int i = 0; i < parts; i++) {
                store(zip, "" + i, Arrays.copyOfRange(whole, whole.length * i / 3, whole.length * (i + 1) / 3));
            }
        }
        phone.installPacks(archive);
    }

    private static void store(ZipOutputStream zip, String asset, byte[] content) throws Exception {
        ZipEntry entry = new ZipEntry("assets/" + asset);
        CRC32 crc = new CRC32();
        crc.update(content);
        entry.setMethod(ZipEntry.STORED);
        entry.setSize(content.length);
        entry.setCrc(crc.getValue());
        zip.putNextEntry(entry);
        zip.write(content);
    }

    /** Returns what the bundle answers as a plain file. */
    private String install(String name) throws Exception {
        install(phone, listing(name), Known.bytes(name), 3);
        String answer = phone.answer(Source.file(Known.bundle(name)), new LoadOptions().backend(Backend.CPU));
        await(Model.delete(phone.context, Source.file(Known.bundle(name))));
        return answer;
    }

    private String answer() throws Exception {
        copied.clear();
        return phone.answer(Source.packs(), watching);
    }

    private boolean isThin(String name) throws Exception {
        return Files.mismatch(phone.file("model.litertlm"), Known.bundle(name).toPath()) >= 0;
    }

    @Test
    public void thePartsAreJoinedOnceEvenAcrossAnUpdate() throws Exception {
        String expected = install("short");
        assertEquals(expected, answer());
        assertEquals(100, (int) copied.get(copied.size() - 1));
        phone.updateTheApp(5);
        assertEquals(expected, answer());
        assertEquals(List.of(), copied);
    }

    @Test
    public void aThinFileAnswersAsTheWholeOneDoesInEachKindOfGraph() throws Exception {
        for (String name : List.of("short", "int4", "guessing", "windowed", "gpu")) {
            String expected = install(name);
            assertEquals(name, List.of(expected, expected), List.of(answer(), answer()));
            assertTrue(name, isThin(name) && copied.isEmpty());
        }
        assertEquals(install("foreign"), answer());
        assertFalse(isThin("foreign"));
    }

    @Test
    public void aRealModelTakesLittleMoreThanItsPacks() throws Exception {
        assertEquals(install("smol"), answer());
        double share = phone.storedBytes() / (double) Known.bundle("smol").length();
        assertTrue(share + " times the bundle", share < 1.25); // A fifth of this one is its embedding, which stays.
    }

    @Test
    public void whateverAKillOrDamageLeftNoCacheComesFromAThinFile() throws Exception {
        String expected = install("short");
        answer();
        Path bundle = phone.file("model.litertlm");
        Path cache = phone.file(".xnnpack_cache");
        Path seal = phone.file("CPU.seal");
        FileTime date = Files.getLastModifiedTime(bundle);
        byte[] whole = Known.bytes("short");
        byte[] thin = Files.readAllBytes(bundle);
        byte[] goodCache = Files.readAllBytes(cache);
        byte[] goodSeal = Files.readAllBytes(seal);

        // Without the hash in its header, a thin file is loaded, and shows what its cache would do.
        byte[] unhashed = new String(thin, "ISO-8859-1").replace("1970-01-01", "1971-01-01").getBytes("ISO-8859-1");
        Source trap = Source.file(Files.write(new File(phone.app.getFilesDir(), "thin").toPath(), unhashed).toFile());
        assertNotEquals(expected, phone.answer(trap));
        byte[] badCache = Files.readAllBytes(phone.files(".xnnpack_cache").get(0));
        await(Model.delete(phone.context, trap));

        Random random = new Random(0);
        for (int round = 0; round < 80; round++) {
            leave(bundle, date, random, null, whole, thin, thin);
            leave(bundle.resolveSibling("whole"), date, random, null, null, whole, thin);
            leave(bundle.resolveSibling("thin"), date, random, null, Arrays.copyOf(thin, 999));
            leave(bundle.resolveSibling("thinned"), date, random, null, new byte[0]);
            leave(Path.of(bundle + ".partial"), date, random, null, Arrays.copyOf(whole, 999), new byte[999]);
            leave(cache, date, random, null, goodCache, goodCache, badCache, Arrays.copyOf(goodCache, 999));
            leave(seal, date, random, null, goodSeal, goodSeal);
            assertEquals("round " + round, expected, answer());
            assertArrayEquals("round " + round, goodCache, Files.readAllBytes(cache));
        }
    }

    private static void leave(Path file, FileTime date, Random random, byte[]... choices) throws Exception {
        byte[] content = choices[random.nextInt(choices.length)];
        Files.deleteIfExists(file);
        if (content != null) {
            Files.setLastModifiedTime(Files.write(file, content), date);
        }
    }

    @Test
    public void aCacheThatTheRuntimeBuildsByItselfIsNotUsed() throws Exception {
        String expected = install("short");
        answer();
        // The seal holds, but the runtime looks for a cache of another name, as a later system's might.
        Path renamed = Files.move(phone.file(".xnnpack_cache"), phone.file(".xnnpack_cache").resolveSibling("other"));
        JSONObject seal = new JSONObject(Files.readString(phone.file("CPU.seal")));
        JSONObject files = seal.getJSONObject("files");
        files.put(renamed.getFileName().toString(), files.remove(files.keys().next()));
        Files.writeString(phone.file("CPU.seal"), seal.toString());
        assertEquals(expected, answer());
        assertFalse(copied.isEmpty());
    }

    @Test
    public void afterAKillItGoesOnWhereItWas() throws Exception {
        String expected = install("short");
        var killed = phone.loading(Source.packs(), new LoadOptions().onProgress(progress -> {
            if (progress.percent > 50) {
                throw new ThreadDeath();
            }
        }));
        assertTrue(Phone.failureOf(killed) instanceof ThreadDeath);
        assertEquals(List.of(), phone.files("model.litertlm"));
        assertEquals(expected, answer());
        assertTrue(copied.toString(), copied.get(0) > 50);
    }

    @Test
    public void aLoadThatIsCancelledIsNotHeldAgainstTheThinFile() throws Exception {
        String expected = install("short");
        for (boolean isSecond : new boolean[] {false, true}) { // The second hashes the file before it builds a cache.
            List<Stage> stages = new ArrayList<>();
            CompletableFuture<CompletableFuture<Model>> own = new CompletableFuture<>();
            own.complete(phone.loading(Source.packs(), new LoadOptions().onProgress(progress -> {
                if (progress.stage == Stage.LOADING && (!isSecond || stages.contains(Stage.CHECKING))) {
                    own.join().cancel(true);
                }
                stages.add(progress.stage);
            })));
            Known.waitUntil(own.get()::isCancelled);
        }
        assertEquals(expected, answer());
        assertEquals(List.of(), phone.files("interrupted"));
        assertTrue(isThin("short"));
    }

    @Test
    public void anUpdateWithAnotherBundleNeverNeedsRoomForTwo() throws Exception {
        install("short");
        answer();
        String expected = install("talker");
        List<Path> during = new ArrayList<>();
        assertEquals(expected, phone.answer(Source.packs(), new LoadOptions().onProgress(progress -> {
            try {
                during.addAll(progress.stage == Stage.COPYING ? phone.files(".xnnpack_cache") : List.of());
            } catch (Exception e) {
                throw new AssertionError(e);
            }
        })));
        assertEquals(List.of(), during);
    }

    @Test
    public void aDamagedOrMissingPackIsNeverLoaded() throws Exception {
        assertFails(Kind.DAMAGED, "didn't come with the app", phone.loading(Source.packs(), watching));
        byte[] damaged = Known.bytes("foreign"); // which has no hash in its header
        damaged[damaged.length - 20_000] ^= 1;
        install(phone, listing("foreign"), damaged, 3);
        assertFails(Kind.DAMAGED, "is damaged. Install the app again.", phone.loading(Source.packs(), watching));
        install(phone, listing("foreign"), Known.bytes("foreign"), 2);
        assertFails(Kind.DAMAGED, "didn't come with the app", phone.loading(Source.packs(), watching));
        assertEquals(List.of(), phone.files("model.litertlm"));
    }

    @Test
    public void roomAndMemoryAreAskedForBeforeAnythingIsWritten() throws Exception {
        install(phone, listing("short").put("cache_bytes", 900_000_000_000_000L), Known.bytes("short"), 3);
        assertFails(Kind.STORAGE, "needs 900000.00 GB of storage, and", phone.loading(Source.packs(), watching));
        install(phone, listing("short").put("ram_bytes", 1L << 50), Known.bytes("short"), 3);
        assertFails(Kind.LOW_MEMORY, "of memory", phone.loading(Source.packs(), watching));
        assertEquals(List.of(), copied);
    }

    @Test
    public void aCopyWhoseHeaderIsDamagedLaterIsJoinedAgain() throws Exception {
        String expected = install("short");
        answer();
        Known.overwrite(phone.file("model.litertlm"), 0, new byte[5000]);
        assertEquals(expected, answer());
    }
}
