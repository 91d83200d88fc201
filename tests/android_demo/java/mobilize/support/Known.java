package mobilize.support;

import static org.junit.Assert.assertTrue;

import java.io.File;
import java.io.IOException;
import java.io.RandomAccessFile;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.attribute.FileTime;
import java.security.MessageDigest;
import java.util.HexFormat;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.TimeUnit;
import java.util.function.BooleanSupplier;
import mobilize.android.internal.bundle.Bundle;
import mobilize.android.internal.bundle.Weights;
import org.json.JSONArray;
import org.json.JSONObject;

/** What bundles.py wrote. */
public final class Known {
    public static File bundle(String name) {
        return new File(System.getProperty("bundles"), name + ".litertlm");
    }

    public static byte[] bytes(String name) throws IOException {
        return Files.readAllBytes(bundle(name).toPath());
    }

    public static String sha256(String name) throws Exception {
        return HexFormat.of().formatHex(MessageDigest.getInstance("SHA-256").digest(bytes(name)));
    }

    /** As a failing disk would: the size and the date stay. */
    public static void overwrite(Path file, long offset, byte[] bytes) throws IOException {
        FileTime before = Files.getLastModifiedTime(file);
        try (RandomAccessFile opened = new RandomAccessFile(file.toFile(), "rw")) {
            opened.seek(offset);
            opened.write(bytes);
        }
        Files.setLastModifiedTime(file, before);
    }

    /** The bundle still loads. */
    public static void damageAWeight(Path bundle) throws IOException {
        long place = new Weights(Bundle.read(bundle.toFile())).cached.lastKey();
        overwrite(bundle, place, new byte[] {(byte) (Files.readAllBytes(bundle)[(int) place] ^ 1)});
    }

    public static JSONObject facts() throws Exception {
        return new JSONObject(Files.readString(new File(System.getProperty("bundles"), "known.json").toPath()));
    }

    public static JSONArray chat(String name) throws Exception {
        return facts().getJSONObject("chats").getJSONArray(name);
    }

    public static void await(CountDownLatch latch) {
        try {
            assertTrue("gave up waiting", latch.await(120, TimeUnit.SECONDS));
        } catch (InterruptedException e) {
            throw new AssertionError(e);
        }
    }

    public static void waitUntil(BooleanSupplier condition) throws InterruptedException {
        for (long deadline = System.nanoTime() + 120_000_000_000L; !condition.getAsBoolean(); Thread.sleep(2)) {
            assertTrue("gave up waiting", System.nanoTime() < deadline);
        }
    }
}
