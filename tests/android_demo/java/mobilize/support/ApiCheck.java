package mobilize.support;

import java.io.File;
import java.io.FileInputStream;
import java.util.List;
import java.util.Set;
import org.codehaus.mojo.animal_sniffer.SignatureChecker;
import org.codehaus.mojo.animal_sniffer.logging.PrintWriterLogger;

/** Given the signatures of an API and a folder of classes, prints each use of something that the API lacks. */
public final class ApiCheck {
    public static void main(String[] arguments) throws Exception {
        SignatureChecker checker = new SignatureChecker(
                new FileInputStream(arguments[0]), Set.of("mobilize.*"), new PrintWriterLogger(System.out));
        checker.setSourcePath(List.of());
        checker.process(new File(arguments[1]));
    }
}
