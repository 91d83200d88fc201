package mobilize.chat;

import java.io.File;
import java.io.FileOutputStream;
import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.StandardCopyOption;
import java.util.Locale;

/** Writes files under a temporary name, so that a file with its real name is always complete. */
public final class Disk {
    private Disk() {}

    static File partial(File file) {
        return new File(file + ".partial");
    }

    /** Gives the partial file its real name. */
    static void finish(File file) throws IOException {
        Files.move(partial(file).toPath(), file.toPath(), StandardCopyOption.ATOMIC_MOVE);
    }

    static void replace(File file, byte[] content) throws IOException {
        try (FileOutputStream out = new FileOutputStream(partial(file))) {
            out.write(content);
            out.getFD().sync();
        }
        finish(file);
    }

    /** Reads a UTF-8 file. Empty if there is no such file. */
    public static String text(File file) throws IOException {
        return file.exists() ? new String(Files.readAllBytes(file.toPath()), StandardCharsets.UTF_8) : "";
    }

    public static void requireSpace(File folder, long bytes, String purpose) throws IOException {
        long free = folder.getUsableSpace();
        if (free < bytes) {
            String message = "%s needs %.2f GB of storage, and %.2f GB is free. Free some, then try again.";
            throw new IOException(String.format(Locale.US, message, purpose, bytes / 1e9, free / 1e9));
        }
    }

    public static void delete(File fileOrFolder) {
        File[] children = fileOrFolder.listFiles();
        for (File child : children == null ? new File[0] : children) {
            delete(child);
        }
        fileOrFolder.delete();
    }
}
