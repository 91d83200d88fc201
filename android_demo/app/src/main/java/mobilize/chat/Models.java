package mobilize.chat;

import static java.nio.charset.StandardCharsets.UTF_8;

import android.content.Context;
import android.content.pm.PackageManager;
import java.io.File;
import java.io.FileOutputStream;
import java.io.IOException;
import java.io.InputStream;
import mobilize.android.Model;
import mobilize.android.ModelInfo;
import mobilize.android.Source;

/** Says which bundle to run: the app's own, or a copy of one that the user has picked since the app was installed. */
final class Models {
    interface Copying {
        /** Throw to abandon the copy. */
        void onCopied(int percent) throws IOException;
    }

    private final Context context;
    private final File picked;
    private final File pickedName;

    Models(Context context) {
        this.context = context;
        File folder = context.getNoBackupFilesDir();
        picked = new File(folder, "model.litertlm");
        pickedName = new File(folder, "model.name");
    }

    /** Null if there is no bundle yet. */
    Source find() {
        deleteLeftovers();
        File pushed = new File(context.getString(R.string.pushed_folder), context.getString(R.string.bundle_name));
        boolean packed = !context.getString(R.string.setup_bytes).equals("0");
        Source own = packed ? Source.packs() : pushed.canRead() ? Source.file(pushed) : null;
        if (own != null && picked.lastModified() < installedAt()) {
            picked.delete();
        } else if (own != null && picked.exists()) {
            Model.delete(context, own).join();
        }
        return picked.exists() ? Source.file(picked) : own;
    }

    /** The name to show for a bundle that doesn't state one. */
    String fileName() throws IOException {
        String name = picked.exists() ? Disk.text(pickedName) : context.getString(R.string.bundle_name);
        return name.replaceFirst("\\.litertlm$", "");
    }

    /** Deletes a copy that was cut short, and what version 0.2.0 of the app made from its bundle. */
    private void deleteLeftovers() {
        if (new File(picked.getParentFile(), "model.sha256").exists()) {
            picked.delete();
        }
        String[] names = {"model.litertlm.partial", "model.sha256", "assembling", "weights", "loading"};
        for (String name : names) {
            Disk.delete(new File(picked.getParentFile(), name));
        }
    }

    /** Copies a bundle in. The previous one is replaced only if the copy is complete and valid. */
    void adopt(PickedDocument document, Copying progress) throws IOException {
        String name = document.name();
        long size = document.size();
        Disk.requireSpace(picked.getParentFile(), size, "A copy of the bundle");
        File partial = Disk.partial(picked);
        try {
            try (InputStream in = document.open(); FileOutputStream out = new FileOutputStream(partial)) {
                for (byte expected : "LITERTLM".getBytes(UTF_8)) { // refuses a wrong file before copying it
                    if (in.read() != expected) {
                        throw new IOException("This is not a LiteRT-LM bundle. Choose a .litertlm file.");
                    }
                    out.write(expected);
                }
                byte[] buffer = new byte[1 << 20];
                for (int count = in.read(buffer); count >= 0; count = in.read(buffer)) {
                    out.write(buffer, 0, count);
                    progress.onCopied(size > 0 ? (int) Math.min(100, 100 * partial.length() / size) : State.NO_PERCENT);
                }
                out.getFD().sync();
            }
            ModelInfo.check(partial);
            Disk.replace(pickedName, name.getBytes(UTF_8));
            Disk.finish(picked);
        } finally {
            partial.delete();
        }
    }

    private long installedAt() {
        try {
            return context.getPackageManager().getPackageInfo(context.getPackageName(), 0).lastUpdateTime;
        } catch (PackageManager.NameNotFoundException e) {
            throw new IllegalStateException("The app is running, so it is installed", e);
        }
    }
}
