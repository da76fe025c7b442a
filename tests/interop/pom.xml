<?xml version="1.0" encoding="UTF-8"?>
<!-- Only names the jars that the Java programs in readers/ run with: a profile for each. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>forebay</groupId>
  <artifactId>interop</artifactId>
  <version>0</version>
  <packaging>pom</packaging>

  <profiles>
    <profile>
      <id>paimon-java</id>
      <dependencies>
        <dependency>
          <groupId>org.apache.paimon</groupId>
          <artifactId>paimon-bundle</artifactId>
          <version>2.1.0</version>
          <exclusions>
            <!-- The bundle already holds them. -->
            <exclusion>
              <groupId>org.apache.paimon</groupId>
              <artifactId>*</artifactId>
            </exclusion>
          </exclusions>
        </dependency>
        <!-- Paimon's Parquet reader loads Hadoop classes, which this has in one jar. -->
        <dependency>
          <groupId>io.trino.hadoop</groupId>
          <artifactId>hadoop-apache</artifactId>
          <version>3.3.5-1</version>
        </dependency>
        <dependency>
          <groupId>org.slf4j</groupId>
          <artifactId>slf4j-nop</artifactId>
          <version>1.7.36</version>
        </dependency>
      </dependencies>
    </profile>

    <profile>
      <id>spark</id>
      <dependencies>
        <dependency>
          <groupId>org.apache.spark</groupId>
          <artifactId>spark-sql_2.13</artifactId>
          <version>4.0.5</version>
        </dependency>
        <dependency>
          <groupId>org.apache.paimon</groupId>
          <artifactId>paimon-spark-4.0_2.13</artifactId>
          <version>2.1.0</version>
          <exclusions>
            <exclusion>
              <groupId>*</groupId>
              <artifactId>*</artifactId>
            </exclusion>
          </exclusions>
        </dependency>
        <dependency>
          <groupId>org.apache.iceberg</groupId>
          <artifactId>iceberg-spark-runtime-4.0_2.13</artifactId>
          <version>1.12.0</version>
        </dependency>
        <!-- With it, Iceberg's JDBC catalog opens forebay's own. -->
        <dependency>
          <groupId>org.xerial</groupId>
          <artifactId>sqlite-jdbc</artifactId>
          <version>3.54.1.0</version>
        </dependency>
      </dependencies>
    </profile>

    <profile>
      <id>debezium</id>
      <dependencies>
        <dependency>
          <groupId>io.debezium</groupId>
          <artifactId>debezium-embedded</artifactId>
          <version>3.3.1.Final</version>
        </dependency>
        <dependency>
          <groupId>io.debezium</groupId>
          <artifactId>debezium-connector-postgres</artifactId>
          <version>3.3.1.Final</version>
        </dependency>
      </dependencies>
    </profile>

    <profile>
      <id>fluss</id>
      <dependencies>
        <dependency>
          <groupId>org.apache.fluss</groupId>
          <artifactId>fluss-client</artifactId>
          <version>1.0.0</version>
        </dependency>
        <dependency>
          <groupId>org.slf4j</groupId>
          <artifactId>slf4j-simple</artifactId>
          <version>1.7.36</version>
        </dependency>
      </dependencies>
    </profile>

    <!-- The newest server on Maven Central. It holds the client's classes, in that older version. -->
    <profile>
      <id>fluss-server</id>
      <dependencies>
        <dependency>
          <groupId>org.apache.fluss</groupId>
          <artifactId>fluss-server</artifactId>
          <version>0.9.1-incubating</version>
        </dependency>
        <dependency>
          <groupId>org.slf4j</groupId>
          <artifactId>slf4j-simple</artifactId>
          <version>1.7.36</version>
        </dependency>
      </dependencies>
    </profile>
  </profiles>
</project>
