package mobilize.android.internal.base;

import static java.nio.charset.StandardCharsets.UTF_8;

import java.io.File;
import java.io.FileOutputStream;
import java.io.IOException;
import java.io.RandomAccessFile;
import java.math.BigInteger;
import java.nio.file.Files;
import java.nio.file.StandardCopyOption;
import java.security.MessageDigest;
import java.security.NoSuchAlgorithmException;
import java.util.Map;
import mobilize.android.MobilizeException;
import mobilize.android.MobilizeException.Kind;

/** Files. Each is written under a temporary name, so that a file with its real name is always complete. */
public final class Disk {
    public interface Blocks {
        void take(byte[] buffer, int count) throws IOException;
    }

    private Disk() {}

    public static File partial(File file) {
        return new File(file + ".partial");
    }

    public static void move(File from, File to) throws IOException {
        Files.move(from.toPath(), to.toPath(), StandardCopyOption.ATOMIC_MOVE);
    }

    /** Writes a JSON object, with the version of its format. */
    public static void write(File file, Map<String, Object> fields) throws IOException {
        try (FileOutputStream out = new FileOutputStream(partial(file))) {
            out.write(Json.write(Json.with(fields, "schema", 1)).getBytes(UTF_8));
            out.getFD().sync();
        }
        move(partial(file), file);
    }

    /** Reads what {@link #write} wrote. Empty if the file is missing or damaged. */
    public static Map<String, Object> read(File file) {
        try {
            return Json.map(Json.parse(new String(Files.readAllBytes(file.toPath()), UTF_8)));
        } catch (IOException | IllegalArgumentException e) {
            return Json.object();
        }
    }

    public static void readBlocks(File file, long begin, long end, Blocks blocks) throws IOException {
        byte[] buffer = new byte[(int) Math.min(1 << 20, end - begin)];
        try (RandomAccessFile in = new RandomAccessFile(file, "r")) {
            in.seek(begin);
            for (long left = end - begin; left > 0; left -= buffer.length) {
                int count = (int) Math.min(left, buffer.length);
                in.readFully(buffer, 0, count);
                blocks.take(buffer, count);
            }
        }
    }

    public static MessageDigest sha256() {
        try {
            return MessageDigest.getInstance("SHA-256");
        } catch (NoSuchAlgorithmException e) {
            throw new IllegalStateException("Every Android has SHA-256", e);
        }
    }

    public static String hex(byte[] sha256) {
        return String.format("%064x", new BigInteger(1, sha256));
    }

    public static void requireSpace(File folder, long bytes, String purpose) {
        long free = folder.getUsableSpace();
        if (free < bytes) {
            throw new MobilizeException(Kind.STORAGE, purpose + " needs " + Text.gigabytes(bytes) + " of storage, and "
                    + Text.gigabytes(free) + " is free. Free some, then try again.");
        }
    }

    public static MobilizeException failure(IOException cause) {
        return new MobilizeException(Kind.STORAGE, "A file of the model's can't be used: " + cause.getMessage(), cause);
    }

    /** A folder's files. None if it isn't a folder. */
    public static File[] children(File folder) {
        File[] children = Files.isSymbolicLink(folder.toPath()) ? null : folder.listFiles();
        return children == null ? new File[0] : children;
    }

    public static void delete(File fileOrFolder) {
        for (File child : children(fileOrFolder)) {
            delete(child);
        }
        fileOrFolder.delete();
    }
}
